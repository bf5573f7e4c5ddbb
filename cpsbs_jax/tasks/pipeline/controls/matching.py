"""Features of a next token that say how it matches a reference.

Only a reference's S tokens can match, so everything here is of size [K, S], never [K, V].
"""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

ORDERS = 4
NAMES = (
    *(f"opens_{n}" for n in range(1, ORDERS + 1)),
    *(f"extends_{n}" for n in range(1, ORDERS + 1)),
    *("repeats", "letters", "letters_in_phrase", "in_place", "space_alone", "lead", "streak"),
    *("on_form", "on_form_letters"),
)
_NEAR = 3  # tokens from the last match
_LONGEST_RUN = 7  # a longer match counts for no more in a claim


class Reference(NamedTuple):
    """Arrays [S], padded with the id −1."""

    ids: Array
    first: Array  # where each token first occurs
    opens_word: Array
    letters: Array
    needed: Array  # [ORDERS, S]: the tokens from the start of the word n-gram that ends here

    @classmethod
    def of(cls, ids: Sequence[int], token_bytes: Sequence[bytes], size: int) -> "Reference":
        """From the first `size` of a reference's ids. Punctuation is a word, as it is for BLEU."""
        ids = list(ids[:size])
        pieces = [token_bytes[token].decode(errors="replace") for token in ids]
        opens = [
            i == 0 or piece[:1].isspace() or _is_mark(piece[:1]) or _is_mark(pieces[i - 1][-1:])
            for i, piece in enumerate(pieces)
        ]
        starts, word = np.flatnonzero(opens), np.cumsum(opens, dtype=int) - 1
        needed = np.full((ORDERS, size), size + 1, np.int32)
        for n in range(ORDERS):
            (places,) = np.nonzero(word >= n)
            needed[n, places] = places - starts[word[places] - n] + 1

        def padded(values: Sequence[int], fill: int = 0) -> np.ndarray:
            return np.array([*values, *[fill] * (size - len(values))], np.int32)

        letters = [len(piece.strip()) for piece in pieces]
        first = [*map(ids.index, ids), *range(len(ids), size)]
        arrays: list = [padded(ids, -1), padded(first), padded(opens) > 0, padded(letters), needed]
        return cls(*arrays)

    def for_runs(self, runs: int) -> "Reference":
        return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (runs, *leaf.shape)), self)


class Progress(NamedTuple):
    """How each of K prefixes stands to the reference."""

    run: Array  # [K, S]: the length of the match that ends at each place with the latest token
    used: Array  # [K, S]: places that an earlier token has matched
    cursor: Array  # [K]: the place after the latest match
    hits: Array  # [K]: tokens that went on with a match

    @classmethod
    def start(cls, k: int, reference: Reference) -> "Progress":
        run, blank = jnp.zeros((k, reference.ids.size), jnp.int32), jnp.zeros(k, jnp.int32)
        return cls(run, run > 0, blank, blank)


def features(reference: Reference, progress: Progress, step: Array) -> tuple[Array, Array]:
    """For one prefix: whether each place's token would claim it [S], and the features [S, D]."""
    place, run = jnp.arange(reference.ids.size), _longer(progress.run)
    fresh, distance = ~progress.used, jnp.abs(place - progress.cursor)
    # A token that occurs several times claims the place that suits it best: a fresh one, then the
    # one that ends the longest match, then the nearest, and of two as near the one ahead.
    standing = fresh * (_LONGEST_RUN + 1) + jnp.minimum(run, _LONGEST_RUN)
    remoteness = 2 * distance + (place < progress.cursor)
    merit = standing * (4 * place.size) - remoteness
    best = jax.ops.segment_max(merit, reference.first, place.size)[reference.first]
    claims = (merit == best) & (reference.ids >= 0)

    counts = fresh & (reference.letters > 0)
    covers = (run >= reference.needed) & counts
    left = jnp.clip((reference.ids >= 0).sum() - place - 1, 0, ORDERS)
    form = (progress.hits + 1) / (step + 2) - 0.5
    columns = [
        *(covers & reference.opens_word),
        *(covers & ~reference.opens_word),
        ~fresh,
        fresh * reference.letters,
        fresh * reference.letters * (run > 1),
        fresh & (distance <= _NEAR),
        fresh & (reference.letters == 0) & (run > 1),
        covers[0] * left,
        fresh * jnp.minimum(run, 8),
        covers.sum(axis=0) * form,
        fresh * reference.letters * form,
    ]
    return claims, jnp.stack(columns, axis=1).astype(jnp.float32) * claims[:, None]


def follow(reference: Reference, progress: Progress, claims: Array, token: Array) -> Progress:
    """One prefix's progress after `token`."""
    equal = reference.ids == token
    run, claimed = jnp.where(equal, _longer(progress.run), 0), claims & equal
    moves = claimed & ~progress.used
    cursor = jnp.where(moves.any(), jnp.argmax(moves) + 1, progress.cursor).astype(jnp.int32)
    return Progress(run, progress.used | claimed, cursor, progress.hits + (run > 1).any())


def _longer(run: Array) -> Array:
    """The length of the match at each place, if the next token were that place's."""
    return jnp.pad(run[:-1], (1, 0)) + 1


def _is_mark(character: str) -> bool:
    return character not in "'’-" and unicodedata.category(character)[0] in "PS"
