"""Text models whose every output can be listed, for checking the text-level calls."""

import dataclasses

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import cpsbs_jax
from cpsbs_jax.models import ToyDecoder

WORDS = [b" a", b" b", b" c", b" d", b" e"]


@dataclasses.dataclass(frozen=True)
class Tables:
    """A ToyDecoder for each first token of the prompt."""

    toy: ToyDecoder
    eos_ids: tuple[int, ...] = (0,)

    def prefill(self, params, prompt, max_steps):
        return prompt.ids[0], np.int32(0), params[prompt.ids[0], 0]

    def step(self, params, shared, cache, token, t):
        row = cache * self.toy.vocabulary + token + 1
        return row, params[shared, row]


def _spelling(piece):
    """As a byte-level vocabulary writes it."""
    kept = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = [byte for byte in range(256) if byte not in kept]
    return "".join(chr(byte if byte in kept else 256 + moved.index(byte)) for byte in piece)


class Enumerable:
    """Token 0 ends a sequence, and the others write `pieces`. An input is `[[kind]]`."""

    def __init__(self, pieces=WORDS, depth=5, seed=0, sharpness=1.0):
        self.pieces, size = [b"", *pieces], len(pieces) + 1
        self.toy, prefixes = ToyDecoder(size, depth), sum(size**n for n in range(depth))
        logits = np.random.default_rng(seed).normal(size=(size, prefixes, size))
        self.params = (sharpness * logits).astype(np.float32)
        vocabulary = {"</s>": 0} | {_spelling(piece): i for i, piece in enumerate(pieces, 1)}
        merges = [("Ġ", word[1:]) for word in vocabulary if word[0] == "Ġ" and len(word) == 2]
        for part in (part for merge in merges for part in merge):
            vocabulary.setdefault(part, len(vocabulary))  # for references; no logit is theirs
        self.tokenizer = Tokenizer(models.BPE(vocabulary, merges))
        self.tokenizer.add_special_tokens(["</s>"])
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()

    @property
    def model(self):
        return cpsbs_jax.from_flax(Tables(self.toy), self.params, self.tokenizer)

    def outputs(self, kind=1, temperature=1.0):
        """{tokens: probability}"""
        found = self.toy.enumerate(self.params[kind], temperature)
        return {tokens: np.exp(log_prob) for tokens, log_prob in found.items()}

    def written(self, tokens):
        return b"".join(self.pieces[token] for token in tokens)

    def expected(self, function, kind=1, temperature=1.0):
        """E[function(text)]"""
        outputs = self.outputs(kind, temperature).items()
        return sum(p * np.asarray(function(self.written(y).decode()), float) for y, p in outputs)


def coverage(intervals, exact):
    low, high = np.transpose(intervals)
    return np.mean((low <= exact) & (exact <= high))
