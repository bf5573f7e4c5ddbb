"""The few things that are asked of a tokenizer library, and their form for tokenizer.json."""

import functools
import json
from collections.abc import Sequence
from typing import Any, Protocol

import tokenizers


class Pieces(Protocol):
    @property
    def controls(self) -> dict[str, int]:
        """Each control token's id, by its text."""

    @property
    def unknown_id(self) -> int | None:
        """The id that stands for whatever the vocabulary lacks."""

    @property
    def size(self) -> int: ...

    def encode(self, text: str, framed: bool, controls: bool = False) -> list[int]:
        """Ids for an input. Text such as </s> stays text, unless `controls` is set."""

    def encode_output(self, text: str) -> list[int]:
        """Ids for a text that stands alone on the model's output side."""

    def encode_after(self, context: str, text: str) -> list[int] | None:
        """The ids of `text` within context + text; None if a token spans the two."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def piece(self, token: int) -> str:
        """A token as the vocabulary spells it."""


class JsonPieces:
    """`definition` is the content of a tokenizer.json."""

    def __init__(self, definition: dict[str, Any]):
        self._definition = definition
        self._plain = self._build()
        self._plain.encode_special_tokens = True
        added = definition.get("added_tokens", [])
        self.controls = {token["content"]: token["id"] for token in added if token["special"]}
        self.size = self._plain.get_vocab_size()
        model = definition["model"]
        self.unknown_id = model.get("unk_id")
        if model.get("unk_token"):
            self.unknown_id = self._plain.token_to_id(model["unk_token"])
        if isinstance(model["vocab"], list):
            # A unigram model also holds its control tokens as pieces. No word has a space in it.
            pieces = [(" " * (p in self.controls) + p, score) for p, score in model["vocab"]]
            fallback = model.get("byte_fallback", False)
            self._plain.model = tokenizers.models.Unigram(pieces, model.get("unk_id"), fallback)

    def frame_as(self, template: str) -> None:
        """Sets the control tokens around an input, which is $A in the template."""
        used = [(word, self.controls[word]) for word in template.split() if word != "$A"]
        frame = tokenizers.processors.TemplateProcessing(single=template, special_tokens=used)
        self._plain.post_processor = frame

    def encode(self, text: str, framed: bool, controls: bool = False) -> list[int]:
        tokenizer = self._with_controls if controls else self._plain
        return tokenizer.encode(text, add_special_tokens=framed).ids

    def encode_output(self, text: str) -> list[int]:
        return self.encode(text, framed=False)

    def encode_after(self, context: str, text: str) -> list[int] | None:
        head = self.encode(context, framed=False)
        both = self._plain.encode(context + text, add_special_tokens=False)
        if not head or both.ids[: len(head)] != head:
            return None
        # An unknown token can swallow the start of `text`, and keep its id.
        return both.ids[len(head) :] if both.offsets[len(head) - 1][1] <= len(context) else None

    def decode(self, ids: Sequence[int]) -> str:
        return self._plain.decode(list(ids), skip_special_tokens=False)

    def piece(self, token: int) -> str:
        return self._plain.id_to_token(token) or ""

    @functools.cached_property
    def _with_controls(self) -> tokenizers.Tokenizer:
        return self._build()

    def _build(self) -> tokenizers.Tokenizer:
        try:
            unlimited = self._definition | {"truncation": None, "padding": None}
            return tokenizers.Tokenizer.from_str(json.dumps(unlimited))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"cannot read the checkpoint's tokenizer.json: {error}") from None
