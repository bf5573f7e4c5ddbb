"""What a run under a budget is given: its floor, and the gold answers that it is to keep."""

from collections.abc import Iterable

import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.strategies import Pivotal
from cpsbs_jax.strategies.thrifty import Allowance, Thrifty
from cpsbs_jax.tasks.spending.budget import BudgetOptions
from cpsbs_jax.types import Strategy

_SPELLINGS, _TOKENS = 32, 16  # for one input, and in one spelling
_LEAST_WIDTH = 8  # a narrower beam has no slot to spare


class Thrift:
    """For `exact_match`, nearly all of the chance of a right answer lies on a few spellings.

    Keeping those for sure leaves almost no variance, and sampling has only the rest to find.
    """

    def __init__(self, inputs: Inputs, options: BudgetOptions, metrics: Iterable[object]):
        is_free = options.budget is not None and not options.constrains(inputs.examples)
        is_whole_text = getattr(options, "extract", None) is None
        is_wide = options.k >= _LEAST_WIDTH and inputs.model.has_logits
        has_golds = any(example.golds for example in inputs.examples)
        self._inputs = inputs
        self._keeps_golds = is_wide and is_whole_text and has_golds and "exact_match" in metrics
        self.is_used = is_free and (self._keeps_golds or options.corpus_error is not None)

    def around(self, strategy: Strategy) -> Strategy:
        if self.is_used and isinstance(strategy, Pivotal):
            return Thrifty(strategy.k, strategy.stratify)
        return strategy

    def given(self, line: int, runs: int, floor: float) -> Allowance | None:
        """What the strategy of `around` takes."""
        return self.allowance(line, runs, floor) if self.is_used else None

    def allowance(self, line: int, runs: int, floor: float) -> Allowance:
        wanted = np.full((_SPELLINGS * self._keeps_golds, _TOKENS), -1, np.int32)
        if self._keeps_golds:
            spellings = self._spellings(self._inputs.examples[line - 1])
            for row, ids in zip(wanted, spellings, strict=False):
                row[: len(ids)] = ids
        floors = np.full(runs, floor, np.float32)
        return Allowance(floors, np.broadcast_to(wanted, (runs, *wanted.shape)))

    def _spellings(self, example: Example) -> list[list[int]]:
        """The gold answers as they stand, and then in other cases, each with its ending."""
        model, stops = self._inputs.model, self._inputs.options.stops
        cases = str, str.lower, str.capitalize, str.title
        texts = dict.fromkeys(case(gold.strip()) for case in cases for gold in example.golds)
        # A model that continues a prompt begins its answer with a space.
        space, stop = " " * model.is_base, "".join(stops[:1])
        found = (model.encode_target(space + text + stop, not stop) for text in texts)
        return [ids for ids in found if 0 < len(ids) <= _TOKENS and max(ids) < model.vocabulary]
