"""Whether two lists of prompts ask the same questions, in the same order."""

import re
from collections.abc import Sequence

from cpsbs_jax.text.scripts import UNSPACED

_WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")


def first_mismatch(ours: Sequence[str], theirs: Sequence[str]) -> int | None:
    """The first place at which they differ by more than a template, a system message or shots.

    Those add the same words to every prompt of a list. Of the words that remain, one prompt of a
    pair must have all that the other has.
    """
    differing = [i for i, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b]
    if not differing:
        return None
    added, elsewhere = _in_every(ours) | _in_every(theirs), set(theirs)
    for i in differing:
        one, other = _words(ours[i]) - added, _words(theirs[i]) - added
        has_moved = ours[i] in elsewhere
        if has_moved or not (one <= other or other <= one) or not (ours[i] and theirs[i]):
            return i
    return None


def _words(prompt: str) -> set[str]:
    return set(_WORD.findall(prompt.casefold()))


def _in_every(prompts: Sequence[str]) -> set[str]:
    distinct = list(set(filter(None, prompts)))
    if len(distinct) < 2:
        return set()
    common = _words(distinct[0])
    for prompt in distinct[1:]:
        common &= _words(prompt)
    return common
