"""Which control variates a job under a budget uses, and their correction of each line's values."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from cpsbs_jax.common.plugins import import_function
from cpsbs_jax.engines.flax.padding import padded_length
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.estimators.controls import coefficients
from cpsbs_jax.estimators.controls.features import Controlled, Features, token_sizes
from cpsbs_jax.estimators.controls.matching import Reference
from cpsbs_jax.estimators.intervals.single_run import Draws
from cpsbs_jax.strategies import Pivotal
from cpsbs_jax.tasks.estimate.options import EstimateOptions
from cpsbs_jax.tasks.estimate.plan import Plan, is_built_in
from cpsbs_jax.types import Strategy

# Coefficients for a user's metric are fitted on a second run. Halving the width pays only where a
# run is far from holding all the probability.
_FIT_FROM = {"budget": 32, "temperature": 0.5, "max_new_tokens": 17}
_MOST_REFERENCE_TOKENS, _MOST_FEATURES = 512, 64


class Controls:
    """The control variates of one job."""

    def __init__(self, inputs: Inputs, plan: Plan, options: EstimateOptions):
        built_in = [name for name, metric in plan.metrics.items() if is_built_in(metric)]
        users = [name for name in plan.metrics if name not in built_in]
        self._model, self._temperature = inputs.model, options.temperature
        features, self._users = options.features, users
        self._features = import_function(features) if isinstance(features, str) else features
        worth_fitting = all(getattr(options, name) >= least for name, least in _FIT_FROM.items())
        self._tuned = {name: own for name, own in coefficients.tuned().items() if name in built_in}
        self._fitted = {*users, *built_in} if features else set(users if worth_fitting else ())
        self.corrected = self._fitted | self._tuned.keys() | ({"entropy"} & set(built_in))
        compares = self._tuned or features
        self._ids = [
            self._reference_ids(example.target) if example.golds and compares else []
            for example in inputs.examples
        ]
        self._size = padded_length(max(map(len, self._ids), default=1))
        self._steps = options.max_new_tokens
        self.least_runs = 2 if self._fitted else 1

    def around(self, strategy: Strategy) -> Strategy:
        """The budget's strategy, made to report the sums that the corrections need."""
        if not self.corrected or not isinstance(strategy, Pivotal):
            return strategy
        return Controlled(
            strategy.k,
            strategy.stratify,
            sizes=token_sizes(self._model.token_bytes),
            compares=bool(self._tuned),
            features=self._features,
            own_count=self._count(self._features) if self._features else 0,
        )

    def given(self, line: int, runs: int) -> Reference:
        return Reference.of(self._ids[line - 1], self._model.token_bytes, self._size).for_runs(runs)

    def correct(
        self, line: int, metric: str, values: np.ndarray, draws: Draws, sums: dict[str, np.ndarray]
    ) -> np.ndarray:
        """values [R, K, ...] less their prediction from the centred sums [R, K, D] of features."""
        if not all(np.isfinite(own).all() for own in sums.values()):
            raise ValueError(f"line {line}: features must be finite for every possible token")
        if metric not in self.corrected:
            return values
        if metric == "entropy" and metric not in self._users:
            # What is left is the sum of each step's exact entropy.
            values = values + sums["general"][..., 0]
        elif metric in self._tuned and self._ids[line - 1]:
            scaled = coefficients.scaled(sums, self._temperature, len(self._ids[line - 1]))
            values = values - scaled @ self._tuned[metric]
        if metric not in self._fitted:
            return values
        offered = np.concatenate([sums[g] for g in ("general", "own") if g in sums], axis=-1)
        columns = np.moveaxis(values.reshape(*values.shape[:2], -1), 2, 0)
        predicted = [coefficients.cross_fitted(draws, offered, column) for column in columns]
        return values - np.stack(predicted, axis=-1).reshape(values.shape)

    def _reference_ids(self, reference: str) -> list[int]:
        model = self._model
        # A model that continues a prompt begins its answer with a space.
        space = " " if model.is_base and not reference[0].isspace() else ""
        ids = model.encode_target(space + reference, end_token=False)
        return [token for token in ids if token < model.vocabulary][:_MOST_REFERENCE_TOKENS]

    def _count(self, features: Features) -> int:
        """D, once the user's function is known to run and to give [V] or [V, D]."""
        vocabulary, ints = self._model.vocabulary, (self._steps, (), self._size)
        tokens, length, ids = (jnp.zeros(shape, jnp.int32) for shape in ints)
        try:
            log_probs = jnp.zeros(vocabulary, jnp.float32)
            shape = jax.eval_shape(features, tokens, length, log_probs, ids).shape
        except Exception as error:  # it is the user's code
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"features(tokens, length, log_probs, reference) raised: {reason}"
            ) from None
        if (
            shape[:1] != (vocabulary,)
            or len(shape) > 2
            or not 0 < math.prod(shape[1:]) <= _MOST_FEATURES
        ):
            raise ValueError(
                f"features must give [{vocabulary}] or [{vocabulary}, D] with D up to "
                f"{_MOST_FEATURES}; got {list(shape)}"
            )
        return math.prod(shape[1:])
