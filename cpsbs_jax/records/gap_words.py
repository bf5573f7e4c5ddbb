"""A comparison's result in plain sentences."""

from collections.abc import Sequence

from cpsbs_jax.estimators.intervals.margin import FAIL, PASS, UNDECIDED
from cpsbs_jax.records import words
from cpsbs_jax.records.kinds import Comparison, Figure, MeanFigure
from cpsbs_jax.records.words import ELSEWHERE, HERE, counted, number, percent, span, subject

_WITHIN_NOISE = "That is within the noise."
_NAMES_LISTED = 3
_DIGITS_OF_FORECAST = 2


def shown(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Those that a reader sees. One is left out if it only repeats another, and decides nothing."""
    repeats = {words.SAME_AS_CORRECT} - {comparisons[0].metric} if comparisons else set()
    return [gap for gap in comparisons if gap.metric not in repeats]


def deciding(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """The first metric's record for each run that is set against a."""
    firsts = [gap for gap in comparisons if gap.metric == comparisons[0].metric]
    baselines, others = (set(names) for names in zip(*map(quoted, firsts), strict=True))
    if len(baselines) > 1 or len(others) < len(firsts):
        raise ValueError("these are the records of several comparisons; give one at a time")
    return firsts


def quoted(gap: Comparison) -> tuple[str, str]:
    """The names of a and b, set off from the words around them."""
    a, b = gap.names or ("a", "b")
    return f'"{a}"', f'"{b}"'


def metric_of(gap: Comparison) -> str:
    return words.metric_name(gap.metric, gap.of_choices or False)


def better_sign(gap: Comparison) -> int | None:
    """1 if more is better and −1 if less is. A verdict takes it to be more, unless it is told."""
    if gap.lower_is_better:
        return -1
    return words.better_sign(gap.metric) or (1 if gap.verdict else None)


def deciding_interval(gap: Comparison) -> list[Figure] | None:
    return gap.interval if gap.on_these_inputs else gap.interval_over_inputs


def overall(comparisons: Sequence[Comparison]) -> str | None:
    """The worst verdict; None if no margin was given."""
    verdicts = {gap.verdict for gap in comparisons}
    return next((verdict for verdict in (FAIL, UNDECIDED, PASS) if verdict in verdicts), None)


def headline(comparisons: Sequence[Comparison]) -> str:
    """The verdict, or else which run is ahead and whether that is more than noise."""
    first, *others = firsts = deciding(comparisons)
    if others:
        return _of_several(firsts)
    return (_of_verdict(first) if first.verdict else _ranked(first)) + _cut(first)


def _cut(gap: Comparison) -> str:
    shares = zip(quoted(gap), (gap.a_unfinished_mass, gap.b_unfinished_mass), strict=True)
    cut = [f"{percent(share)} of the outputs of {name}" for name, share in shares if share]
    return f" The length limit cut {' and '.join(cut)}." if cut else ""


def _scores(gap: Comparison) -> str:
    a, b = quoted(gap)
    return f"{subject(metric_of(gap))} is {number(gap.a)} for {a} and {number(gap.b)} for {b}"


def _margin(gap: Comparison) -> str:
    return f"the margin of {gap.margin:g}" + f" {HERE}" * bool(gap.on_these_inputs)


def _assumed_side(gap: Comparison) -> str:
    is_assumed = not gap.lower_is_better and words.better_sign(gap.metric) is None
    return " A higher figure is taken to be better." if is_assumed else ""


def _assumed_range(gaps: Sequence[Comparison]) -> str:
    told = " With no known range, a pass assumes that no value lies far from those seen."
    return told * any(gap.assumes_range for gap in gaps)


def _of_verdict(gap: Comparison) -> str:
    a, b = quoted(gap)
    claim = {PASS: "is not", FAIL: "is"}.get(gap.verdict or "", "may or may not be")
    opening = f"{str(gap.verdict).capitalize()}: {b} {claim} worse than {a}"
    sentences = f"{opening} by more than {_margin(gap)}. {_scores(gap)}.{_assumed_side(gap)}"
    return f"{sentences}{_assumed_range([gap])} {remedy(gap)}".rstrip()


def remedy(gap: Comparison) -> str:
    """What would settle an undecided verdict."""
    if gap.verdict != UNDECIDED:
        return ""
    budget = gap.budget_needed and f"{gap.budget_needed} times the budget"
    inputs = gap.inputs_needed and counted(_rounded_up(gap.inputs_needed), "input")
    if budget:
        return f"If the gap stays, about {budget}{f' or {inputs}' * bool(inputs)} would settle it."
    if inputs:
        return f"If the gap stays, about {inputs} would settle it, and more budget would not."
    if deciding_interval(gap) is None:
        lacking = "more samples of each input" if gap.on_these_inputs else "more distinct inputs"
        return f"There is no interval to go by, which takes {lacking}."
    return "More work is unlikely to settle it: the gap is too near the margin, or in doubt."


def _rounded_up(count: int) -> int:
    unit = 10 ** max(len(str(count)) - _DIGITS_OF_FORECAST, 0)
    return -(-count // unit) * unit


def _ranked(gap: Comparison) -> str:
    (a, b), name = quoted(gap), metric_of(gap)
    if isinstance(gap.difference, list):
        return f"{_scores(gap)}."
    if not gap.difference:
        return f"{a} and {b} have the same {name}: {number(gap.a)}."
    if noise(gap) == _WITHIN_NOISE:
        return (
            f"Neither run is clearly ahead. {_scores(gap)}, and the gap of "
            f"{number(abs(gap.difference))} is within the noise."
        )
    sign = better_sign(gap)
    runs = [(a, gap.a), (b, gap.b)][:: 1 if gap.difference * (sign or 1) > 0 else -1]
    (ahead, value), (behind, other) = runs
    return (
        f"{ahead} scores {'better' if sign else 'higher'} than {behind} by "
        f"{number(abs(gap.difference))}: its {name} is {number(value)}, against {number(other)}. "
        f"{noise(gap)}"
    )


def _of_several(firsts: Sequence[Comparison]) -> str:
    first = firsts[0]
    opening = f"{len(firsts)} runs are set against {quoted(first)[0]} by their {metric_of(first)}"
    if isinstance(first.difference, list):
        return f"{opening}."
    outcomes: dict[str, list[str]] = {}
    verdict = overall(firsts)
    for gap in sorted(firsts, key=lambda gap: gap.verdict != verdict):
        outcomes.setdefault(outcome(gap), []).append(quoted(gap)[1])
    told = " ".join(f"{each.capitalize()}: {_some(names)}." for each, names in outcomes.items())
    is_cut = any(gap.a_unfinished_mass or gap.b_unfinished_mass for gap in firsts)
    cut = " The length limit cut some outputs." * is_cut
    if not verdict:
        return f"{opening}. {told}{cut}"
    assumed = _assumed_side(first) + _assumed_range(firsts)
    return f"{told} These {opening}, with {_margin(first)}.{assumed}{cut}"


def outcome(gap: Comparison) -> str:
    """How b stands against a, in a word or two."""
    if gap.verdict:
        return gap.verdict
    side = clear_side(gap.interval_over_inputs)
    if not side:
        return "within the noise" if gap.interval_over_inputs else "not known"
    sign = better_sign(gap)
    if sign:
        return "clearly worse" if side == sign else "clearly better"
    return "clearly lower" if side > 0 else "clearly higher"


def _some(names: Sequence[str]) -> str:
    others = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + f" and {others} more" * (others > 0)


def clear_side(interval: Sequence[Figure] | None) -> int:
    """1 if an interval on one number is all above 0, −1 if it is all below, and else 0."""
    low, high = interval or (None, None)
    if isinstance(low, list) or isinstance(high, list):
        return 0
    return 1 if low is not None and low > 0 else -1 if high is not None and high < 0 else 0


def noise(gap: Comparison) -> str:
    if isinstance(gap.difference, list):
        return ""
    if gap.interval is None and gap.interval_over_inputs is None:
        return "There is no interval, so it is not known whether that is more than noise."
    if clear_side(gap.interval_over_inputs):
        return "That is more than noise, and should hold on other inputs like these."
    if clear_side(gap.interval):
        return f"That is more than noise {HERE}, but {ELSEWHERE} it could go either way."
    return _WITHIN_NOISE


def how_measured(comparisons: Sequence[Comparison]) -> list[str]:
    """Sentences on what the intervals rest on, where that is not one observation for each input."""
    first, *others = deciding(comparisons)
    sentences = []
    if first.clusters:
        inputs, clusters = counted(first.inputs, "input"), counted(first.clusters, "cluster")
        sentences.append(
            f"The {inputs} are in {clusters}, and each cluster counts as one observation."
        )
    if first.unreached:
        table = first.inputs + first.unreached
        sentences.append(f"It stopped after {first.inputs:,} of the {table:,} inputs.")
    if first.level:
        every = "for all the runs at once" if others else "at every look that was taken"
        sentences.append(f"The intervals are widened, so that they hold {every}.")
    if first.kl and first.total_variation:
        kl, variation = _distance(first.kl), _distance(first.total_variation)
        sentences.append(
            f"Each output was scored under both systems. Their KL divergence is {kl}, "
            f"and their total variation is {variation}."
        )
    return sentences


def _distance(mean: MeanFigure) -> str:
    if mean["estimate"] is None:
        return "infinite"
    return number(mean["estimate"]) + f" ({span(mean['interval'])})" * bool(mean["interval"])
