"""Text to ids and back, for both back ends. A user's text never becomes a control token unasked."""

import copy
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cpsbs_jax.text import thoughts
from cpsbs_jax.text.chat import ChatTemplate
from cpsbs_jax.text.pieces import Pieces

_MASK = "\U000f0000"  # a private-use character
# Texts that seldom merge with what follows them, to stand in for a prompt.
_CONTEXTS = (_MASK, "\n", "0", "a", ".")
_FALLBACK = re.compile("<0x[0-9A-F]{2}>")


class Tokenizer:
    """`config` is tokenizer_config.json."""

    def __init__(self, pieces: Pieces, config: dict[str, Any]):
        self.pieces, self.template = pieces, ChatTemplate(config)
        # The marks of a thought stay in the text, so that it can be told from the answer.
        controls = pieces.controls.items()
        self._hidden_ids = {token for text, token in controls if not thoughts.is_mark(text)}
        texts = sorted(pieces.controls, key=len, reverse=True)
        self._control = re.compile("(" + ("|".join(map(re.escape, texts)) or "(?!)") + ")")

    def encode(self, text: str, framed: bool = True) -> list[int]:
        """Ids for `text`, framed by the start or end token that the model expects of an input."""
        return self.pieces.encode(text, framed)

    def encode_around(
        self, surround: Callable[..., str], texts: Sequence[str], framed: bool = False
    ) -> list[int]:
        """Ids for surround(*texts), with the control tokens that `surround` adds and no others."""
        if not any(map(self.first_control, texts)):
            ids = self.pieces.encode(surround(*texts), framed=False, controls=True)
        else:
            # A mark inside each control text of `texts` hides it while the others are found.
            mask = _MASK * ("".join(texts).count(_MASK) + 1)
            masked = [self._control.sub(lambda m: m[0][0] + mask + m[0][1:], t) for t in texts]
            ids = []
            for i, part in enumerate(self._control.split(surround(*masked))):
                is_control, plain = i % 2, part.replace(mask, "")
                ids += [self.pieces.controls[part]] if is_control else self.encode(plain, False)
        return self._frame(ids) if framed else ids

    def encode_continuation(self, text: str) -> list[int]:
        """Ids that add exactly `text` to a prompt, with no space that the tokenizer puts first."""
        alone = self.pieces.encode_output(text)
        if self.decode_continuation(alone) == text:
            return alone
        spellings = (self.pieces.encode_after(context, text) for context in _CONTEXTS)
        return next((ids for ids in spellings if ids is not None), alone)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of ids that stand alone. Those that are `hidden` give none."""
        return self.pieces.decode([i for i in ids if not self.hidden(i)])

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """The text that ids add to a prompt's, with the first token's space."""
        anchor, length = self._anchor
        return self.decode([*anchor, *ids])[length:]

    def hidden(self, token: int) -> bool:
        """Whether this is a control token, or past the vocabulary."""
        return token in self._hidden_ids or token >= self.pieces.size

    def hide(self, tokens: Iterable[int]) -> None:
        """For tokens that are no part of a text, such as a speech model's timestamps."""
        self._hidden_ids.update(tokens)

    def showing(self, mark: str) -> "Tokenizer":
        """One that writes out the control tokens in `mark`, so that it can be found in a text."""
        shown = {self.pieces.controls[text] for text in self._control.findall(mark)}
        if shown.isdisjoint(self._hidden_ids):
            return self
        other = copy.copy(self)
        other._hidden_ids = self._hidden_ids - shown
        return other

    def difference_from(self, other: "Tokenizer") -> str | None:
        """The first token that the two spell otherwise, in words."""
        both = self.pieces, other.pieces
        for token in range(max(pieces.size for pieces in both)):
            ours, theirs = (each.piece(token) if token < each.size else None for each in both)
            if ours != theirs:
                return f"token {token} is {ours!r} in one and {theirs!r} in the other"
        return None

    def first_control(self, text: str) -> str | None:
        match = self._control.search(text)
        return match[0] if match else None

    def first_unknown(self, text: str) -> str | None:
        """A character of `text` that the vocabulary lacks, or else such a word."""

        def lacks(part: str) -> bool:
            return self.pieces.unknown_id in self.encode(part, framed=False)

        word = next(filter(lacks, text.split()), None)
        return word and next(filter(lacks, word), word)

    @functools.cached_property
    def drops_first_space(self) -> bool:
        """Whether a text that stands alone loses the space with which its first token begins."""
        anchor = self._anchor[0]
        return self.decode_continuation(anchor) != self.decode(anchor)

    def token_bytes(self, vocabulary: int) -> list[bytes]:
        """The UTF-8 that each id adds in the middle of a text; it can be part of a character."""
        return [self._bytes_of(token) for token in range(vocabulary)]

    def mended(self, ids: Sequence[int]) -> str | None:
        """For ids with byte-fallback pieces, the text that they add, as their bytes spell it.

        One broken byte makes the library write U+FFFD for the sound ones around it too.
        """
        if not any(_FALLBACK.fullmatch(self.pieces.piece(i)) for i in ids if not self.hidden(i)):
            return None
        return b"".join(map(self._bytes_of, ids)).decode(errors="replace")

    def _bytes_of(self, token: int) -> bytes:
        text = self.decode_continuation([token])
        return _raw_bytes(self.pieces.piece(token)) if "\ufffd" in text else text.encode()

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], int]:
        """The ids of some short text, and that text's length."""
        ids = self.pieces.encode_output("a")
        if not self.decode(ids).strip():
            readable = (i for i in range(self.pieces.size) if self.decode([i]).isalnum())
            ids = [next(readable, 0)]
        return ids, len(self.decode(ids))

    def _frame(self, ids: list[int]) -> list[int]:
        """Adds the start and end tokens of an input, where `ids` do not have them already."""
        bare, framed = self.encode("a", framed=False), self.encode("a")
        at = next(i for i in range(len(framed) + 1) if framed[i : i + len(bare)] == bare)
        head, tail = framed[:at], framed[at + len(bare) :]
        has_head, has_tail = ids[:at] == head, ids[len(ids) - len(tail) :] == tail
        return ([] if has_head else head) + ids + ([] if has_tail else tail)


def _raw_bytes(piece: str) -> bytes:
    """The bytes of a byte-fallback piece such as <0xE2>, or of a byte-level one."""
    if _FALLBACK.fullmatch(piece):
        return bytes.fromhex(piece[3:5])
    # Byte-level vocabularies write the bytes that do not print as characters from 256 on.
    moved = [*range(33), *range(127, 161), 173]
    if any(ord(c) >= 256 + len(moved) for c in piece):
        return piece.encode()
    return bytes(ord(c) if ord(c) < 256 else moved[ord(c) - 256] for c in piece)
