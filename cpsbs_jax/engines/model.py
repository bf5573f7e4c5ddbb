"""What every engine's model is to a task: a way from text to ids and back."""

import abc
import dataclasses
import datetime
import functools
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from cpsbs_jax.data.example import Example, Source
from cpsbs_jax.engines.input_format import InputFormat
from cpsbs_jax.engines.options import MAX_TOKENS, Distribution, Resources
from cpsbs_jax.engines.protocol import Encoded, Engine, OutputScorer, Pair, PairScorer, Workload
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.transformer import Prompt
from cpsbs_jax.strategies.length_model import LengthModel
from cpsbs_jax.strategies.options import DEFAULT_METHOD
from cpsbs_jax.text import thoughts
from cpsbs_jax.text.chat import Message, as_messages, begun_answer, question_place
from cpsbs_jax.text.lines import check_segment
from cpsbs_jax.text.tokenizer import Tokenizer
from cpsbs_jax.types import Decoder, PyTree

INSTALL = "in a clone of the project, run: pip install '.[transformers]'"
_ANSWER = "Answer\U000f0001"  # stands for an answer, to see what a chat template puts around one


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Model(abc.ABC):
    """A model with its tokenizer, from `load`, `from_transformers` or `from_flax`."""

    backend: ClassVar[str]
    default_method: ClassVar[str] = DEFAULT_METHOD
    has_logits: ClassVar[bool] = True  # for every token, at each step
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    prefix: str
    chat: bool
    input_format: InputFormat
    checkpoint: Checkpoint | None = None
    loaded_with: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # `load`'s arguments
    if TYPE_CHECKING:
        # With `prompts`, the arguments of the functional layer. Only the Flax engine has them.
        decoder: Decoder = dataclasses.field(init=False)
        params: PyTree = dataclasses.field(init=False)

    @property
    @abc.abstractmethod
    def eos_ids(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def vocabulary(self) -> int:
        """The number of logits."""

    @property
    @abc.abstractmethod
    def continues_prompt(self) -> bool:
        """Whether an output goes on from the prompt, as in a model with no encoder."""

    @abc.abstractmethod
    def engine(self, workload: Workload) -> Engine:
        """What decodes with this model."""

    def scorer(self, distribution: Distribution, resources: Resources) -> OutputScorer:
        raise ValueError(
            f"scoring a given text needs full logits, which a {self.backend} does not give"
        )

    def option_scorer(self, workload: Workload) -> PairScorer:
        """For the listed options of multiple choice."""
        return self.scorer(workload.distribution, workload.resources)

    def check_positions(self, line: int, prompt: int, output: int) -> None:  # noqa: B027
        """Refuses lengths that the model has no positions for."""

    def check_coverage(self) -> None:
        """Refuses the coverage penalty, unless this model can give one."""
        raise ValueError(f"coverage_penalty needs the flax back end, and this is {self.backend}")

    @property
    def is_base(self) -> bool:
        """Whether it just goes on from the prompt's text, with no turn to end."""
        return self.continues_prompt and not self.chat

    def prompts(self, sources: Sequence[Source]) -> Prompt:
        """The sources, after the prefix, as one padded batch [B, S] for `decode`."""
        raise ValueError(f"the functional layer needs the flax back end, not {self.backend}")

    def for_examples(self, examples: Sequence[Example]) -> Self:
        """The same model, as these need it.

        If any is a chat, all go through the chat template. Its texts show their `thought_end`.
        """
        chat = self.chat or any(as_messages(example.prompt) for example in examples)
        if self.input_format.chat_args and not chat:
            raise ValueError("chat_args goes with chat")
        self.tokenizer.template.check_arguments(self.input_format.chat_args)
        tokenizer = self.tokenizer.showing(examples[0].thought_end or "" if examples else "")
        is_same = chat == self.chat and tokenizer is self.tokenizer
        return self if is_same else dataclasses.replace(self, chat=chat, tokenizer=tokenizer)

    @property
    def settings(self) -> dict[str, Any]:
        """All about it that decides a result."""
        identity = {"prefix": self.prefix, "backend": self.backend, "revision": self.fingerprint}
        reading: dict[str, object] = {
            "chat": self.chat,
            "control_tokens": self.input_format.control_tokens,
            "chat_args": self.input_format.chat_args or None,
        }
        return reading | dict(self.loaded_with) | identity

    @property
    def shards(self) -> int:
        """The number of devices that the weights are split over."""
        return 1

    @property
    def reads_audio(self) -> bool:
        """Whether its inputs are audio files."""
        return False

    def input_files(self, inputs: Iterable[Encoded]) -> list[Path]:
        """The files that these inputs stand for."""
        return []

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """What tells these weights from others."""

    @property
    def probe(self) -> list[dict[str, float]] | None:
        """For weights that we cannot see: the log-probabilities that they give on fixed prompts."""
        return None

    def agrees_with(self, probe: list[dict[str, float]] | None) -> bool:
        """Whether this is the model that gave that `probe`, up to rounding."""
        return probe is None

    @property
    def forced_tokens(self) -> list[str]:
        """What the checkpoint puts before every output. It is conditioning, and in no record."""
        return []

    def before_output(self, source: Encoded) -> list[int]:
        """The tokens that an output follows: the prompt's, or those that start a decoder."""
        return (as_ids(source) or []) if self.continues_prompt else []

    def text(self, tokens: Sequence[int]) -> str:
        """The text of generated ids, up to the first end token."""
        ids = np.asarray(tokens).tolist()
        end = next((i for i, token in enumerate(ids) if token in self.eos_ids), len(ids))
        tokenizer, ids = self.tokenizer, ids[:end]
        text = (
            tokenizer.decode_continuation(ids) if self.continues_prompt else tokenizer.decode(ids)
        )
        if "\ufffd" in text and (mended := tokenizer.mended(ids)):
            return mended if self.first_space_counts else mended.removeprefix(" ")
        return text

    def source_text(self, source: Source) -> str:
        """A source as records and metrics show it."""
        if isinstance(source, str | os.PathLike):
            return os.fspath(source)
        if messages := as_messages(source):
            return messages[question_place(messages)]["content"]
        return self.tokenizer.decode(as_ids(source) or [])

    def encode_sources(self, sources: Sequence[Source], new_tokens: int = 0) -> list[Encoded]:
        """Each source's ids, or none for a blank one, with room for `new_tokens` after them."""
        if isinstance(sources, str):
            raise ValueError("expected a list of strings, not one string")
        return [self.encode_line(line, s, new_tokens) for line, s in enumerate(sources, 1)]

    def encode_line(self, line: int, source: Source, new_tokens: int = 0) -> Encoded:
        ids = as_ids(source)
        if messages := as_messages(source, f"line {line}"):
            ids = self._encode_messages(messages)
        elif ids is None:
            text = check_segment(source, f"line {line}")
            ids = self.encode_source(text) if text.strip() else []
        self.check_ids(line, ids)
        self.check_room(line, len(ids), new_tokens)
        return ids

    def encode_source(self, source: str) -> list[int]:
        if self.chat:
            return self._encode_messages([{"role": "user", "content": source}])
        if self.input_format.control_tokens is None:
            return self.tokenizer.encode(self.prefix + source)
        trusted, plain = self.input_format.divide(self.prefix, source)
        return self.tokenizer.encode_around(lambda text: trusted + text, [plain], framed=True)

    def _encode_messages(self, messages: list[Message]) -> list[int]:
        """The prefix goes before the content of the message that is to be answered."""
        prefixes = [""] * len(messages)
        prefixes[question_place(messages)] = self.prefix
        render = self._render if begun_answer(messages) is None else self._render_unfinished
        divided = map(self.input_format.divide, prefixes, (m["content"] for m in messages))
        trusted, plain = zip(*divided, strict=True)

        def surround(*plain: str) -> str:
            parts = zip(messages, trusted, plain, strict=True)
            return render([m | {"content": a + b} for m, a, b in parts])

        return self.tokenizer.encode_around(surround, plain)

    def encode_target(self, target: str, end_token: bool = True) -> list[int]:
        """The ids with which the model would write `target`."""
        opening = self._turn[0] if self.chat else ""
        if self.continues_prompt and opening.strip():  # such as an empty thought
            opening = "" if thoughts.has_thought(target) else opening
            ids = self.tokenizer.encode_around(lambda text: opening + text, [target])
        elif self.continues_prompt:
            ids = self.tokenizer.encode_continuation(opening + target.removeprefix(opening))
        else:
            ids = self.tokenizer.pieces.encode_output(target)
        return ids + self._end_of_answer(end_token)

    def _end_of_answer(self, is_wanted: bool) -> list[int]:
        end = self._turn[1] if self.chat else None
        ends = list(self.eos_ids[:1]) if end is None else [end]
        return ends if is_wanted else []

    def encode_pair(self, line: int, source: Source, target: Source, end_token: bool) -> Pair:
        """A source and its target. Spaces between them go to the target, as models write them."""
        ids = as_ids(target)
        if ids is None:
            text = check_segment(target, f"target {line}")
            if self.is_base and isinstance(source, str):
                kept = source.rstrip(" ") or source
                source, text = kept, source[len(kept) :] + text
            begun = begun_answer(source)
            if begun is not None and (messages := as_messages(source)):
                kept = messages[-1]["content"] = begun.rstrip(" ")
                source, text = messages, begun[len(kept) :] + text
                ids = self.tokenizer.encode_continuation(text) + self._end_of_answer(end_token)
            else:
                ids = self.encode_target(text, end_token)
        elif end_token and not set(ids[-1:]) & set(self.eos_ids):
            ids += self.encode_target("")
        self.check_ids(line, ids)
        return self.encode_line(line, source, len(ids)), ids

    def check_ids(self, line: int, ids: Sequence[int]) -> None:
        for token in ids:
            if not 0 <= token < self.readable_tokens:
                known = 0 <= token < self.tokenizer.pieces.size
                cause = "; the tokenizer is larger than the embedding" if known else ""
                raise ValueError(
                    f"line {line} has token {token}, and the model has "
                    f"{self.readable_tokens:,} tokens{cause}"
                )

    @property
    def readable_tokens(self) -> int:
        """The rows of the embedding."""
        return self.vocabulary

    def check_room(self, line: int, prompt: int, output: int) -> None:
        if max(prompt, output) > MAX_TOKENS:
            raise ValueError(
                f"line {line} has {max(prompt, output):,} tokens; the limit is {MAX_TOKENS:,}"
            )
        if prompt:
            self.check_positions(line, prompt, output)

    def fit_length_model(self, sources: Sequence[Source], targets: Sequence[str]) -> LengthModel:
        """The `length_model` option of beam search, from parallel text."""
        pairs = zip(self.encode_sources(sources), targets, strict=True)
        lengths = [(len(s), len(self.encode_target(t))) for s, t in pairs if s and t.strip()]
        return LengthModel.fit([pair[0] for pair in lengths], [pair[1] for pair in lengths])

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        return self.tokenizer.token_bytes(self.vocabulary)

    @property
    def first_space_counts(self) -> bool:
        """Whether an output's text has the space with which its first token begins."""
        return self.continues_prompt or not self.tokenizer.drops_first_space

    def _render(self, messages: list[Message], opens: bool = True) -> str:
        date = datetime.datetime.fromisoformat(self.input_format.date)
        return self.tokenizer.template.render(messages, date, self.input_format.chat_args, opens)

    def _render_unfinished(self, messages: list[Message]) -> str:
        """A chat up to the end of its last message's text, with that turn left open."""
        if not self.continues_prompt:
            raise ValueError("a model with an encoder cannot go on from the assistant's message")
        marked = messages[-1] | {"content": messages[-1]["content"] + _ANSWER}
        before, shown, _ = self._render([*messages[:-1], marked], opens=False).rpartition(_ANSWER)
        if not shown:
            raise ValueError("the chat template leaves out the assistant's last message")
        return before

    @functools.cached_property
    def _turn(self) -> tuple[str, int | None]:
        """The text that the chat template puts before an answer, and the token that ends one."""
        asked = [{"role": "user", "content": "?"}]
        answered = self._render([*asked, {"role": "assistant", "content": _ANSWER}], opens=False)
        before, shown, after = answered.partition(_ANSWER)
        prompt = self._render(asked)
        opening = before.removeprefix(prompt) if shown and before.startswith(prompt) else ""
        end = self.tokenizer.first_control(after)
        return opening, None if end is None else self.tokenizer.pieces.controls[end]


def check_shared_positions(line: int, prompt: int, output: int, positions: int | None) -> None:
    """For a model whose prompt and output share one table of positions."""
    if positions and prompt + output > positions:
        raise ValueError(
            f"line {line} needs {prompt:,} positions for its prompt and {output:,} for its "
            f"output (see max_new_tokens); the model's limit is {positions:,}"
        )


def check_source_positions(line: int, source: int, positions: int | None) -> None:
    """For an encoder's table of positions."""
    if positions and source > positions:
        raise ValueError(f"line {line} has {source:,} tokens; the model's limit is {positions:,}")


def as_ids(source: object) -> list[int] | None:
    """A list or an array of whole numbers as a list; None for anything else."""
    ids = source.tolist() if hasattr(source, "tolist") else source
    if isinstance(ids, list | tuple) and all(isinstance(i, numbers.Integral) for i in ids):
        return list(map(int, ids))
    return None
