"""Control variates, which lower the variance of a built-in metric under a budget with no bias."""

import functools
import json
from collections.abc import Mapping, Sequence
from importlib import resources

import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.flax.padding import padded_length
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.system import System
from cpsbs_jax.estimators.intervals.mean import Values
from cpsbs_jax.strategies import Pivotal
from cpsbs_jax.tasks.pipeline.controls.features import NAMES, Controlled, token_sizes
from cpsbs_jax.tasks.pipeline.controls.matching import Reference

_MOST_REFERENCE_TOKENS = 512


@functools.cache
def coefficients() -> dict[str, np.ndarray]:
    """For each metric, how much of the `scaled` sums to take off, from the benchmark `tuning`."""
    stored = json.loads(resources.files(__package__).joinpath("coefficients.json").read_bytes())
    return {metric: np.array([row[name] for name in NAMES]) for metric, row in stored.items()}


def controlled(metrics: Mapping[str, object]) -> set[str]:
    """The names of those that have control variates."""
    return {name for name, metric in metrics.items() if metric in ("entropy", *coefficients())}


def _sums(outputs: Outputs) -> np.ndarray:
    return np.asarray(outputs.beams.report["own"]["sums"])


class Controls:
    def __init__(self, system: System, examples: Sequence[Example], metrics: set[str]):
        self._model, self._temperature = system.model, system.distribution.temperature
        self._metrics, self._compares = metrics, metrics != {"entropy"}
        self._size = padded_length(max((len(self._ids(each)) for each in examples), default=1))

    def around(self, strategy: Pivotal) -> Controlled:
        """The same method, made to report the sums of features."""
        sizes = token_sizes(self._model.token_bytes)
        return Controlled(strategy.k, strategy.stratify, sizes=sizes, compares=self._compares)

    def reference(self, example: Example) -> Reference:
        return Reference.of(self._ids(example), self._model.token_bytes, self._size)

    def scaled(self, example: Example, outputs: Outputs) -> np.ndarray:
        """The sums [R, K, NAMES], in units in which one set of coefficients suits every line."""
        # τ·log p is the gap between logits, and one token matters less in a longer sentence.
        units = [self._temperature if name.startswith("log_prob") else 1 for name in NAMES]
        return _sums(outputs) * units / (len(self._ids(example)) + 2)

    def added(
        self, example: Example, outputs: Outputs, values: dict[str, Values]
    ) -> dict[str, Values]:
        """The values, with the control of each metric that has one."""

        def control(metric: str) -> np.ndarray:
            if metric == "entropy":  # what is left is the sum of each step's exact entropy
                return -_sums(outputs)[..., NAMES.index("log_prob")]
            return self.scaled(example, outputs) @ coefficients()[metric] * bool(self._ids(example))

        controlled = self._metrics & values.keys()
        return values | {name: values[name]._replace(control=control(name)) for name in controlled}

    def _ids(self, example: Example) -> list[int]:
        if not (self._compares and example.golds):
            return []
        model, reference = self._model, example.target
        # A model that continues a prompt begins its answer with a space.
        space = " " if model.is_base and not reference[0].isspace() else ""
        ids = model.encode_target(space + reference, end_token=False)
        return [token for token in ids if token < model.vocabulary][:_MOST_REFERENCE_TOKENS]
