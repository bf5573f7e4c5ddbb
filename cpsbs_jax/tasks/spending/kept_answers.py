"""The gold answers that a run under a budget keeps for sure.

For `exact_match`, nearly all of the chance of a right answer lies on a few spellings. Keeping those
leaves almost no variance, and sampling has only the rest to find.
"""

import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.system import System

_SPELLINGS, _TOKENS = 32, 16  # for one input, and in one spelling
LEAST_WIDTH = 8  # a narrower beam has no slot to spare
NONE = np.zeros((0, _TOKENS), np.int32)


def kept_answers(system: System, example: Example) -> np.ndarray:
    """The ids [spellings, tokens] of the golds as they stand and in other cases, padded with −1."""
    model, stop = system.model, "".join(system.distribution.stops[:1])
    cases = str, str.lower, str.capitalize, str.title
    texts = dict.fromkeys(case(gold.strip()) for case in cases for gold in example.golds)
    space = " " * model.is_base  # with which a model that continues a prompt begins its answer
    spellings = (model.encode_target(space + text + stop, not stop) for text in texts)
    usable = (ids for ids in spellings if 0 < len(ids) <= _TOKENS and max(ids) < model.vocabulary)
    table = np.full((_SPELLINGS, _TOKENS), -1, np.int32)
    for row, ids in zip(table, usable, strict=False):
        row[: len(ids)] = ids
    return table
