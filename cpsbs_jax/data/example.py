"""One input, with all that belongs to it. It goes down to the engine and the grader unchanged."""

import dataclasses
import os
from collections.abc import Mapping, Sequence, Sized
from typing import Any, Literal, NamedTuple

from cpsbs_jax.common import storage
from cpsbs_jax.common.line_warnings import input_name
from cpsbs_jax.data.choices import Choices
from cpsbs_jax.text.chat import Message
from cpsbs_jax.text.thoughts import Thought

# Text, chat messages, token ids that are taken as they are, or the path of an audio file.
Source = str | Sequence[Message] | Sequence[int] | os.PathLike[str]
Id = str | int  # from a table's id_field
_LONGEST_CLUSTER = 64  # characters, as many as its digest has


class Form(NamedTuple):
    """What an output must look like."""

    kind: Literal["regex", "choices", "json_schema"]
    value: str | tuple[str, ...]  # a schema is its JSON


@dataclasses.dataclass(frozen=True)
class Example:
    line: int  # from 1
    prompt: Source | None = None  # as the model reads it; None beside saved samples
    question: Source | None = None  # the prompt with no system message and no shots
    references: Sequence[str] | None = None  # None if the job has none
    id: Id | None = None
    row: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # every column of its table
    form: Form | None = None  # its own constraint
    text: str = ""  # the question as records and metrics show it, once that is known
    choices: Choices | None = None  # its own options; the references are then their labels
    group: str | None = None
    cluster: str | None = None  # rows with the same one are one observation
    in_thought: bool = False  # whether the prompt opens a thought, which the output has to close
    thought_end: str | None = None  # the user's own mark; `in_thought` is then set too
    # These two are for a task of another tool, which has rules of its own.
    option_ids: Sequence[tuple[list[int], list[int]]] = ()  # each option's context, and itself
    stops_in_thought: bool = False  # whether a stop string also counts there
    ids: Sized = ()  # the prompt as one model reads it, once a `System` has; empty if it is blank

    @property
    def name(self) -> str:
        """What its user knows it by."""
        return input_name(self.line, self.id, is_table=bool(self.row))

    @property
    def prompt_sha256(self) -> str | None:
        """What tells it from another input with the same `text`, if anything could."""
        messages = self.question if isinstance(self.question, list) else []
        is_chat = len(messages) > 1 and isinstance(messages[0], Mapping)
        if not is_chat and not self.choices:
            return None
        return storage.digest([messages if is_chat else self.text, self.choices])

    @property
    def golds(self) -> list[str]:
        """The references that are not blank."""
        return [reference for reference in self.references or () if reference.strip()]

    @property
    def target(self) -> str:
        return next(iter(self.golds), "")

    @property
    def thought(self) -> Thought:
        return Thought.of(self.in_thought, self.thought_end)

    def with_thought_end(self, mark: str | None) -> "Example":
        """No opening mark is known, so all before this one is thought."""
        return dataclasses.replace(self, thought_end=mark, in_thought=True) if mark else self

    def after_thought(self, text: str) -> str | None:
        """What follows any thought in one of its outputs; None if the thought never ends."""
        return self.thought.answer(text)


def cluster_name(value: str) -> str:
    """A cluster as records hold it: its value, or the digest of a long one."""
    return value if len(value) <= _LONGEST_CLUSTER else storage.digest(value)


def have_references(examples: Sequence[Example]) -> bool:
    return all(example.references is not None for example in examples)
