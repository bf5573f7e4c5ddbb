"""A transformers tokenizer as ours, so that both back ends read and write the same text."""

import copy
import json
from collections.abc import Sequence
from typing import Any

from cpsbs_jax.text.pieces import JsonPieces, Pieces
from cpsbs_jax.text.tokenizer import Tokenizer


def wrap_tokenizer(given: Any, source_language: str | None) -> Tokenizer:
    if hasattr(given, "src_lang") or source_language is not None:
        given = copy.deepcopy(given)
        given.src_lang = source_language or given.src_lang
        # M2M100's will not encode an output without one, though it then adds no tag.
        given.tgt_lang = getattr(given, "tgt_lang", None) or given.src_lang
    pieces: Pieces
    if hasattr(given, "backend_tokenizer"):
        pieces = JsonPieces(json.loads(given.backend_tokenizer.to_str()))
    else:
        pieces = _PythonPieces(given)
    return Tokenizer(pieces, given.special_tokens_map | {"chat_template": given.chat_template})


class _PythonPieces:
    """A tokenizer with no tokenizer.json, such as Marian's, M2M100's or ByT5's."""

    def __init__(self, given: Any):
        self._given = given
        self.controls = dict(zip(given.all_special_tokens, given.all_special_ids, strict=True))
        self.unknown_id, self.size = given.unk_token_id, len(given)

    def encode(self, text: str, framed: bool, controls: bool = False) -> list[int]:
        how = {"add_special_tokens": framed, "split_special_tokens": not controls}
        return self._given(text, verbose=False, **how)["input_ids"]

    def encode_output(self, text: str) -> list[int]:
        how = {"add_special_tokens": False, "split_special_tokens": True}
        return self._given(text_target=text, verbose=False, **how)["input_ids"]

    def encode_after(self, context: str, text: str) -> list[int] | None:
        head, both = self.encode(context, False), self.encode(context + text, False)
        apart = head and both[: len(head)] == head and head[-1] != self.unknown_id
        return both[len(head) :] if apart else None

    def decode(self, ids: Sequence[int]) -> str:
        return self._given.decode(list(ids), clean_up_tokenization_spaces=False)

    def piece(self, token: int) -> str:
        return self._given.convert_ids_to_tokens(token) or ""
