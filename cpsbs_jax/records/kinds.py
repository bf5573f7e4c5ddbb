"""The results of the text-level calls, which are also the records that the command writes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from cpsbs_jax.data.example import Id
from cpsbs_jax.engines.options import DEFAULT_LIMIT

# A number, or for a vector metric a list of them; None where there is none.
Figure = Any


def as_figure(value: ArrayLike | None) -> Figure:
    """Floats and lists, with None for NaN and for an end that is not known."""
    return None if value is None else np.where(np.isfinite(value), value, np.array(None)).tolist()


def as_pair(ends: ArrayLike | None) -> list[Figure] | None:
    """An interval as a figure; None if it has no end at all."""
    return as_figure(ends) if ends is not None and np.isfinite(ends).any() else None


def ends_of(pair: list[Figure]) -> np.ndarray:
    """A stored pair as an array [2, ...], with ±inf for an end that is not known."""
    low, high = np.array(pair, float)
    return np.array([np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)])


def added(default: Callable[[], object] = lambda: None) -> Any:
    """A field that is written only where it is set, so a record that lacks it still opens."""
    return dataclasses.field(default_factory=default, metadata={"added": True})


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """One sequence of a run."""

    text: str
    tokens: list[int]  # generated ids, with the end token
    log_prob: float  # under the distribution that was sampled
    model_log_prob: float | None  # at temperature 1, untruncated; a server may not say
    log_weight: float | None  # the `ht` weight; None for a search
    finished: bool  # False if the length limit cut it
    score: float | None = None  # what a beam search with a corrected score ranks by
    log_potential: float | None = added()  # log φ, under a potential
    # Through a server. Where the first is set, `log_prob` is only an upper bound.
    least_log_prob: float | None = added()
    by_chance: float | None = added()  # the part of the weight that another run might not give it

    @property
    def log_inclusion(self) -> float | None:
        """log π = log p − log weight, as for `Beams`; None for a search."""
        if self.log_weight is None:
            return None
        return self.log_prob + (self.log_potential or 0) - self.log_weight


@dataclasses.dataclass(frozen=True)
class Sample:
    """One run on one input."""

    line: int
    repeat: int
    source: str
    method: str
    hypotheses: list[Hypothesis]  # most probable first
    dropped_mass: float | None = None  # under keep_mass: an estimate of the probability left out
    warnings: list[str] = added(list)  # keys of WARNINGS
    id: Id | None = added()
    messages: list[dict[str, str]] = added(list)  # if the input was a chat; `source` is its last
    constraint: str | None = added()  # its kind; the weights then sum to its probability
    cut: str | None = added()  # if any was cut: text, wrong, or unknown if the limit was our own
    in_thought: bool | None = added()  # the prompt opened a thought
    lost_mass: float | None = added()  # of prefixes after which no token was possible
    thought_end: str | None = added()  # the user's own mark
    log_ceiling: float | None = added()  # under a constraint: a sure bound on its log-probability

    @property
    def best(self) -> str:
        """The text with the best score, or else the most probable."""
        ranked = sorted(self.eligible, key=lambda h: -(h.score or 0))
        return ranked[0].text if ranked else ""

    @property
    def cut_rule(self) -> str | None:
        """As the option `cut`. If a record does not say, a cut at our default limit was ours."""
        cut_at = {len(h.tokens) for h in self.hypotheses if not h.finished}
        if self.cut == "unknown" or (self.cut is None and DEFAULT_LIMIT in cut_at):
            return None
        return self.cut or "text"

    @property
    def eligible(self) -> list[Hypothesis]:
        """Those that may be chosen. A cut one may only if none finished, or its user lets it."""
        finished = [h for h in self.hypotheses if h.finished]
        return finished if finished and self.cut_rule != "text" else self.hypotheses


def together(samples: list[Sample], cut: str | None = None) -> Sample:
    """One line's runs as one, most probable first. `cut` overrides what they say of cut outputs."""
    every = sorted((h for own in samples for h in own.hypotheses), key=lambda h: -h.log_prob)
    rule = cut or next((own.cut for own in samples if own.cut), None)
    return dataclasses.replace(samples[0], hypotheses=every, cut=rule)


@dataclasses.dataclass(frozen=True)
class Score:
    """The log-probability of one target."""

    line: int
    tokens: list[int]
    log_prob: float | None  # −inf, written as null, if a truncation excludes the target
    model_log_prob: float | None
    id: Id | None = added()
    source: str | None = added()
    text: str | None = added()


@dataclasses.dataclass(frozen=True)
class Estimate:
    """For a vector metric, each figure is a list, and `interval` a pair of lists."""

    line: int | None  # None for a corpus mean
    method: str
    estimator: str
    metric: str
    unbiased: bool
    estimate: Figure = None
    std_error: Figure = None
    interval: list[Figure] | None = None  # 95%
    values: list[Figure] = dataclasses.field(default_factory=list)  # one for each repeat
    effective_sample_size: float | None = None
    dropped_mass: float | None = None
    unfinished: int = 0  # sequences that the length limit cut
    warnings: list[str] = dataclasses.field(default_factory=list)  # keys of WARNINGS
    id: Id | None = added()
    bounds: list[Figure] | None = added()  # they always hold; for a metric with a known range
    # Where the error bar is from inside the runs: std_error², but 0 if all their draws agree.
    variance: Figure = added()
    interval_over_inputs: list[Figure] | None = added()  # a corpus mean's, on other such inputs
    log_estimate: float | None = added()  # of `probability`
    source: str | None = added()
    references: list[str] = added(list)
    group: str | None = added()  # a line's, or the one that a corpus mean is over
    unfinished_mass: float | None = added()  # of the outputs that the length limit cut
    bracket: list[Figure] | None = added()  # see `Chance`
    timed_out: int | None = added()  # texts on which the metric ran out of time
    reference_words: float | None = added()  # of `wer`: its weight in the pooled rate
    signature: str | None = added()  # of a corpus score of sacrebleu's
    metric_range: list[float] | None = added()  # where the metric's name does not say it
    bias: Figure = added()  # see `Chance`
    unseen_mass: float | None = added()  # of the sequences that no run found
    lost_mass: float | None = added()  # see `Sample`
    effort: float | None = added()  # under `corpus_error`: one over the weight of a draw
    # Of a corpus mean of `answers`: on how many inputs only more budget would settle the figure.
    unsettled: int | None = added()
    cluster: str | None = added()  # inputs with the same one are one observation
    prompt_sha256: str | None = added()  # where `source` is not all that the model was asked
    interval_of_draws: list[Figure] | None = added()  # see `Chance`


class Chance(TypedDict):
    """A probability. A sampler whose one run gives no error bar has None for those parts."""

    estimate: float
    interval: list[float] | None
    variance: float | None
    bounds: NotRequired[list[float]]
    # Where more than chance is in doubt: two estimates whose expectations lie around the truth.
    bracket: NotRequired[list[float]]
    bias: NotRequired[float]  # under a constraint: an estimate of it, which the interval allows for
    runs: NotRequired[int]  # if the variance is from the spread between so many runs
    # Where `interval` is narrower than the draws alone allow, as little that is right can have
    # been missed. Over many inputs that little adds up, so a corpus mean uses this one.
    interval_of_draws: NotRequired[list[float]]


def allowed_by_draws(figures: Mapping[str, Figure]) -> Figure:
    """The interval of a `Chance`, or of an `Estimate`'s fields, before any ceiling narrowed it."""
    return figures.get("interval_of_draws") or figures.get("interval")


class Answer(TypedDict):
    answer: str
    probability: float
    interval: list[float] | None
    correct: NotRequired[bool]


class WeightedText(TypedDict):
    text: str
    weight: float
    cut: NotRequired[bool]  # by the length limit


@dataclasses.dataclass(frozen=True)
class Answers:
    """The distribution over answers for one input."""

    line: int
    source: str
    answers: list[Answer]  # most probable first
    majority: str | None = None
    entropy: float | None = None  # of the answers, in nats
    no_answer_mass: float = 0.0  # of outputs in which `extract` found nothing
    unfinished_mass: float = 0.0  # of outputs that the length limit cut; they count as they are
    unseen_mass: float | None = None  # of the sequences that no run found
    unfinished: int = 0
    biased: list[str] = dataclasses.field(default_factory=list)  # the names of such fields
    samples: list[WeightedText] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    id: Id | None = added()
    references: list[str] = added(list)
    correct: Chance | None = added()
    pass_at: dict[str, Chance] = added(dict)  # keyed by k
    majority_at: dict[str, Chance] = added(dict)  # keyed by k
    metric: str | None = added()  # that `correct` is by
    acc_norm: float | None = added()  # 1 if the likeliest option for each character is right
    group: str | None = added()
    timed_out: int | None = added()  # texts on which the metric ran out of time
    effort: float | None = added()  # under `corpus_error`: one over the weight of a draw
    lost_mass: float | None = added()  # see `Sample`
    cluster: str | None = added()  # these two are as for an estimate
    prompt_sha256: str | None = added()


class StoredTerm(TypedDict):
    """A `Term`, from `terms.stored`. None stands for what is infinite or not known."""

    estimate: Figure
    variance: Figure
    freedom: NotRequired[float]
    excess: list[Figure]
    bracket: NotRequired[list[Figure]]
    bounds: NotRequired[list[Figure]]
    weight: NotRequired[float]
    bias: NotRequired[Figure]


class MovedOutput(TypedDict):
    """An output whose probability differs between two systems."""

    text: str
    a: float  # its probability under a
    b: float
    grade: Figure
    cut: NotRequired[bool]  # by the length limit


@dataclasses.dataclass(frozen=True)
class Gap:
    """The difference a − b in one metric on one input, from `versus`."""

    line: int
    metric: str
    difference: Figure = None
    interval: list[Figure] | None = None  # 95%
    a: Figure = None
    b: Figure = None
    unbiased: bool = True
    warnings: list[str] = dataclasses.field(default_factory=list)  # keys of WARNINGS
    term: StoredTerm | None = None  # all that the mean needs of the gap; a blank line has none
    id: Id | None = added()
    source: str | None = added()
    references: list[str] = added(list)
    group: str | None = added()
    cluster: str | None = added()  # these two are as for an estimate
    prompt_sha256: str | None = added()
    metric_range: list[float] | None = added()  # where the metric's name does not say it
    a_unfinished_mass: float | None = added()  # of the outputs that the length limit cut
    b_unfinished_mass: float | None = added()
    budget: int | None = added()  # that each side got
    paired_by: str | None = added()  # "outputs" if each was scored under both, or else "rows"
    kl: StoredTerm | None = added()  # KL(a‖b) in nats; its estimate is None if it is infinite
    total_variation: StoredTerm | None = added()
    gained: list[MovedOutput] = added(list)  # the outputs that b favours most, against a
    lost: list[MovedOutput] = added(list)  # and those that a does
    # The work of both sides, on the first metric's record.
    decoded_tokens: int | None = added()
    scored_tokens: int | None = added()


class MeanFigure(TypedDict):
    estimate: float | None  # None if it is infinite
    interval: list[Figure] | None  # 95%, on these inputs


class ComparedRow(TypedDict, total=False):
    """One input of a comparison."""

    input: Id | None  # its id, or else its line
    source: str | None
    references: list[str]
    texts: list[str | None]  # each run's likeliest answer or chosen output
    a: float
    a_interval: list[Figure] | None
    b: float
    b_interval: list[Figure] | None
    difference: float
    difference_interval: list[Figure] | None
    gained: list[MovedOutput]
    lost: list[MovedOutput]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The mean of one metric's paired differences, a − b."""

    metric: str
    difference: Figure
    interval: list[Figure] | None  # 95%, on these inputs
    interval_over_inputs: list[Figure] | None  # 95%, on others like them
    a: Figure
    b: Figure
    inputs: int
    unbiased: bool
    warnings: list[str] = dataclasses.field(default_factory=list)
    # The mean mass of the outputs that the length limit cut, on each side that has any.
    a_unfinished_mass: float | None = added()
    b_unfinished_mass: float | None = added()
    names: list[str] = added(list)  # of a and b
    of_choices: bool | None = added()  # it compares corpus scores of `mbr`
    clusters: int | None = added()  # if they are fewer than the inputs
    unreached: int | None = added()  # more inputs, which `versus` stopped before
    level: float | None = added()  # of each interval, if it is above 95% so that several hold
    paired_by: str | None = added()  # of `versus`: "outputs" or "rows"
    kl: MeanFigure | None = added()  # these two are means over the inputs, if paired by outputs
    total_variation: MeanFigure | None = added()
    # On the first metric's record alone.
    verdict: str | None = added()  # pass, fail or undecided
    margin: float | None = added()
    on_these_inputs: bool | None = added()  # the verdict goes by `interval`
    lower_is_better: bool | None = added()  # as the user said
    # Either would settle an undecided verdict, if the gap stayed as it is.
    budget_needed: int | None = added()  # so many times as much
    inputs_needed: int | None = added()  # so many in all
    settings: list[dict[str, str]] = added(list)  # of a and b, in words
    higher: list[int] = added(list)  # on how many inputs a is higher, and on how many b is
    clearly_higher: list[int] = added(list)  # the same, where an input's interval excludes 0
    unknown: int | None = added()  # on how many a side has no figure. On the others they tie
    rows: list[ComparedRow] = added(list)  # the inputs that clearly moved, and then the largest
    assumes_range: bool | None = added()  # a pass rests on a range that was guessed from the values


@dataclasses.dataclass(frozen=True)
class Decision:
    """The minimum Bayes risk choice for one input."""

    line: int
    text: str
    expected_utility: float | None
    top: list[dict[str, Any]]  # the best few, each with `text` and `expected_utility`
    unfinished: int = 0
    warnings: list[str] = added(list)
    id: Id | None = added()
    # With the source, all that a corpus score and a comparison need.
    references: list[str] = added(list)
    source: str | None = added()
    tokenize: str | None = added()
    group: str | None = added()
    in_thought: bool | None = added()  # as for a sample
    thought_end: str | None = added()
    cluster: str | None = added()  # these two are as for an estimate
    prompt_sha256: str | None = added()


@dataclasses.dataclass(frozen=True)
class Rescored:
    """The best text for one input under several scorers."""

    line: int
    text: str
    score: float | None
    top: list[dict[str, Any]]  # the best few, each with `text`, `score` and its `parts`
    id: Id | None = added()
    source: str | None = added()
