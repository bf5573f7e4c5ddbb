"""A checkpoint's tokenizer, under which a user's text never becomes a control token."""

import datetime
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import tokenizers

_MASK = "\U000f0000"  # a private-use character


class Tokenizer:
    """`definition` is tokenizer.json; `config` is tokenizer_config.json."""

    def __init__(self, definition: dict[str, Any], config: dict[str, Any]):
        self._definition, self._config = definition, config
        self._special = {
            token["content"]: token["id"]
            for token in definition.get("added_tokens", [])
            if token["special"]
        }
        self._plain = self._build()
        self._plain.encode_special_tokens = True
        model = definition["model"]
        if isinstance(model["vocab"], list):
            # A unigram model also holds its control tokens as pieces. No word has a space in it.
            pieces = [(" " * (p in self._special) + p, score) for p, score in model["vocab"]]
            fallback = model.get("byte_fallback", False)
            self._plain.model = tokenizers.models.Unigram(pieces, model.get("unk_id"), fallback)

    def encode(self, text: str, framed: bool = True) -> list[int]:
        """Ids for `text`, framed by the start or end token that the model expects of an input."""
        return self._plain.encode(text, add_special_tokens=framed).ids

    def encode_chat(self, text: str) -> list[int]:
        """Ids for a conversation of one user message, up to where the answer begins."""
        control = re.compile("(" + "|".join(map(re.escape, self._control_texts)) + ")")
        if not self._special or not control.search(text):
            return self._with_controls.encode(self._render(text), add_special_tokens=False).ids
        # A mark inside each control text of the message hides it while the template's are found.
        mask = _MASK * (text.count(_MASK) + 1)
        masked = control.sub(lambda match: match[0][0] + mask + match[0][1:], text)
        ids: list[int] = []
        for i, part in enumerate(control.split(self._render(masked))):
            ids += [self._special[part]] if i % 2 else self.encode(part.replace(mask, ""), False)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text of generated ids. Control tokens, and ids past the vocabulary, give none."""
        return self._plain.decode([i for i in ids if i not in self._special_ids])

    def token_bytes(self, vocabulary: int) -> list[bytes]:
        """The UTF-8 that each id adds in the middle of a text; it can be part of a character."""
        anchor = self.encode("a", framed=False)
        start = len(self.decode(anchor))
        texts = (self.decode([*anchor, i])[start:] for i in range(vocabulary))
        return [
            _raw_bytes(self._plain.id_to_token(i) or "") if "\ufffd" in text else text.encode()
            for i, text in enumerate(texts)
        ]

    def _build(self) -> tokenizers.Tokenizer:
        try:
            unlimited = self._definition | {"truncation": None, "padding": None}
            return tokenizers.Tokenizer.from_str(json.dumps(unlimited))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"cannot read the checkpoint's tokenizer.json: {error}") from None

    @functools.cached_property
    def _with_controls(self) -> tokenizers.Tokenizer:
        return self._build()

    @functools.cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self._special.values())

    @functools.cached_property
    def _control_texts(self) -> list[str]:
        return sorted(self._special, key=len, reverse=True)

    @functools.cached_property
    def _template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        source = self._config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not source:
            raise ValueError("the checkpoint has no chat template")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        return sandbox.from_string(source)

    def _render(self, message: str) -> str:
        from jinja2 import TemplateError

        def refuse(reason: str) -> None:
            raise TemplateError(reason)

        names = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in self._config.items()
            if name.endswith("_token") and value
        }
        try:
            return self._template.render(
                names,
                messages=[{"role": "user", "content": message}],
                add_generation_prompt=True,
                tools=None,
                raise_exception=refuse,
                strftime_now=datetime.datetime.now().strftime,
            )
        except TemplateError as error:
            raise ValueError(f"the checkpoint's chat template failed: {error}") from None


def _raw_bytes(piece: str) -> bytes:
    """The bytes of a byte-fallback piece such as <0xE2>, or of a byte-level one."""
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    # Byte-level vocabularies write the bytes that do not print as characters from 256 on.
    moved = [*range(33), *range(127, 161), 173]
    if any(ord(c) >= 256 + len(moved) for c in piece):
        return piece.encode()
    return bytes(ord(c) if ord(c) < 256 else moved[ord(c) - 256] for c in piece)
