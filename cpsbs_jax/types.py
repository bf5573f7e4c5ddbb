"""The two protocols that the beam loop joins, and the values that pass between them."""

import enum
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypedDict, runtime_checkable

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

PyTree: TypeAlias = Any  # arrays, nested in any way that JAX can flatten


class Decoder(Protocol):
    """A sequence model, written for one example and one hypothesis; the library adds both axes.

    It is a static argument of `jit`, so make it a frozen dataclass. It may also have the methods
    of `HasForward` and `HasCoverage`.
    """

    @property
    def eos_ids(self) -> tuple[int, ...]: ...

    def prefill(
        self, params: PyTree, inputs: PyTree, max_steps: int
    ) -> tuple[PyTree, PyTree, Array]:
        """(shared, cache, logits [V] of the first token). `shared` is the same for every beam."""

    def step(
        self, params: PyTree, shared: PyTree, cache: PyTree, token: Array, t: Array
    ) -> tuple[PyTree, Array]:
        """(cache, logits [V] of the next token), given generated token number t, from 0."""


@runtime_checkable
class HasForward(Protocol):
    """A decoder that can score in one parallel pass, which scoring then prefers."""

    def forward(self, params: PyTree, inputs: PyTree, tokens: Array) -> Array:
        """The logits [n, T, V] before each of one input's tokens [n, T]."""


@runtime_checkable
class HasCoverage(Protocol):
    """A decoder with cross-attention, which the coverage penalty needs."""

    def coverage(self, cache: PyTree) -> Array | None:
        """The attention [S] paid so far to each source token, or None."""


class TakesGiven(Protocol):
    """A strategy that is given something for each run, such as a sequence to hold."""

    def init(self, key: Array, given: PyTree, /) -> PyTree:
        """The strategy's own state at the start of a run."""


class Hypotheses(NamedTuple):
    """The beam before a step. At the first, slot 0 holds the empty prefix and the rest nothing."""

    step: Array  # scalar, from 0
    tokens: Array  # [K, T], zero past each length
    length: Array  # [K]
    log_prob: Array  # [K]; −inf in an empty slot
    log_weight: Array  # [K]: the running estimator weight; −inf in an empty slot
    score: Array  # [K]: what the strategy last ranked by; log_prob unless it said otherwise
    finished: Array  # [K]
    ends: Any = None  # [K, V]: whether each child would be a whole sequence
    log_coverage: Array | None = None  # [K]: Σ_i log min(attention paid to source token i, 1)


class Choice(NamedTuple):
    """The next beam. A NaN in a valid slot's `log_weight` reports a draw that failed."""

    parent: Array  # [K]
    token: Array  # [K]
    valid: Array  # [K]
    log_weight: Array | None = None  # [K]; None for a search
    score: Array | None = None  # [K]


class ErrorBars(enum.Enum):
    """What a sampler offers for measuring its own error."""

    ONLY_BOUNDS = enum.auto()  # its weights are not to be trusted, but its probabilities are
    FROM_REPEATS = enum.auto()  # only the spread between independent runs
    FROM_INDEPENDENT_DRAWS = enum.auto()  # one run's draws vary no more than independent ones
    FROM_DISTINCT_DRAWS = enum.auto()  # as that, and one whose weight is its probability was sure


class Report(TypedDict, total=False):
    """Figures about a run, each there only where it applies."""

    model_rows: Array  # the prefixes for which a next token was decoded, over all steps
    lost_mass: Array  # the weight of prefixes with no possible token, which the results lack
    target: Any  # the `Target` that gave the tokens their probabilities, for the losses
    context: Array  # [S]: as given to `decode`
    dropped_mass: Array  # under keep_mass: an estimate of the probability that was left out
    log_inclusion: Array  # of the sequence that `Hindsight` held
    log_ceiling: Array  # under a constraint: a sure upper bound on its log-probability
    log_potential: Array  # [K], under a constraint: each result's log φ
    least_log_prob: Array  # [K], from a server: `log_prob` is then the most that it can be
    by_chance: Array  # [K], from a server: the part of each weight that was not sure
    could_be_right: Array  # the probability of the dropped prefixes that could be a gold answer's
    own: dict[str, Array]  # whatever else a strategy reports


class Strategy(struct.PyTreeNode):
    """A way to choose the next beam of k. Widths are static; temperatures are traced."""

    k: int = struct.field(pytree_node=False)
    # JAX calls two dataclasses with equal static fields the same structure, whatever their types,
    # and `jit` can then run one strategy's program for another. So the type is a field too.
    _kind: type | None = struct.field(pytree_node=False, default=None, kw_only=True, repr=False)

    weighted: ClassVar[bool] = True  # a sampler, whose results carry estimator weights
    distinct: ClassVar[bool] = True  # no sequence is returned twice
    takes_sizes: ClassVar[bool] = False  # its weights hold for children that do not sum to 1
    error_bars: ClassVar[ErrorBars] = ErrorBars.FROM_REPEATS

    def __post_init__(self) -> None:
        object.__setattr__(self, "_kind", type(self))

    @property
    def unbiased(self) -> bool:
        """Whether Σ weight·f(y) has the expectation E[f(y)]."""
        return self.weighted

    def init(self, key: Array) -> PyTree:
        """The strategy's own state at the start of a run."""
        return None

    def select(
        self, key: Array, state: PyTree, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, PyTree]:
        """Chooses among the children, whose conditional log-probabilities are log_probs [K, V].

        A finished hypothesis has one child, token 0, of probability 1. A prefix with no possible
        token has a row of −inf: any child of it is dropped, but its weight must not be NaN.
        """
        raise NotImplementedError

    def report(self, state: PyTree) -> Report:
        """Figures about a whole run, for `Beams.report`."""
        return {}

    def report_slots(self, state: PyTree) -> Report:
        """Figures [K, ...] about each slot. `Beams.report` has them in the results' order."""
        return {}


class Beams(NamedTuple):
    """The results of runs, most probable first. Every field has the leading axes [B, R]."""

    tokens: Array  # [K, T]: generated ids with the end token, then zeros
    length: Array  # [K]
    log_prob: Array  # [K], under the distribution that was sampled; −inf in an empty slot
    model_log_prob: Array  # [K], at temperature 1 and untruncated
    log_weight: Array | None  # [K]: the `ht` weight; None for a search
    score: Array  # [K]: a scored search's own measure; otherwise log_prob
    finished: Array  # [K]: False where the length limit cut the sequence
    valid: Array  # [K]: False in an empty slot
    failed: Array  # the model or the draw gave NaN, and the run's other fields are void
    stepwise: Array | None  # the stepwise estimate of `per_token`, if one was given
    report: Report

    @property
    def log_inclusion(self) -> Array:
        """log π [K] = log p − log weight: the chance of each result, as its weight accounts for it.

        It is the product of the steps' inclusion probabilities along the way that this run took,
        and 0 for a sequence that was sure to be kept. It is −inf in an empty slot.
        """
        if self.log_weight is None:
            raise ValueError("a search has no inclusion probabilities; use a sampler")
        log_mass = self.log_prob + self.report.get("log_potential", 0)
        return jnp.where(self.valid, log_mass - self.log_weight, -jnp.inf)

    def with_width(self, width: int) -> "Beams":
        """The same with `tokens` [..., width]: cut there, or padded with zeros."""
        tokens = self.tokens[..., :width]
        padding = [(0, 0)] * (tokens.ndim - 1) + [(0, width - tokens.shape[-1])]
        library = np if isinstance(tokens, np.ndarray) else jnp
        return self._replace(tokens=library.pad(tokens, padding))
