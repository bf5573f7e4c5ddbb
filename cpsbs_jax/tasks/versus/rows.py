"""One input's records of `versus`, from what both systems drew on it."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np

from cpsbs_jax.estimators import overlap
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.gaps import Gaps, Scale
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.estimators.intervals.single_run import assumed_range
from cpsbs_jax.records import terms
from cpsbs_jax.records.kinds import Estimate, Gap, MovedOutput, StoredTerm, as_figure, as_pair
from cpsbs_jax.tasks.versus.contender import Drawn, Output
from cpsbs_jax.tasks.versus.pairing import Pairing

# Each system gives these another value for the same output.
DEPEND_ON_SYSTEM = ("entropy", "probability")
_MOST_MOVED = 3
_INFINITE = Term(np.array(np.inf), np.array(0.0), math.inf, np.zeros(2), np.full(2, np.inf))


def records(a: Drawn, b: Drawn, pairing: Pairing | None, budget: int) -> list[Gap]:
    """One for each metric. The first also has what belongs to none."""
    both = zip(a.estimates, b.estimates, strict=True)
    gaps = [_record(ours, theirs, a, b, pairing) for ours, theirs in both]
    gaps = [dataclasses.replace(gap, budget=budget if gap.term else None) for gap in gaps]
    if pairing:
        kl = terms.stored(overlap.kl_divergence(pairing.a, pairing.b) or _INFINITE)
        variation = terms.stored(overlap.total_variation(pairing.a, pairing.b))
        gaps = [
            dataclasses.replace(gap, kl=kl, total_variation=variation)
            if gap.paired_by == "outputs"
            else gap
            for gap in gaps
        ]
        gaps[0] = _with_moved(gaps[0], _moved(gaps[0].metric, a, b, pairing))
    decoded, scored = a.decoded_tokens + b.decoded_tokens, pairing.scored_tokens if pairing else 0
    gaps[0] = dataclasses.replace(gaps[0], decoded_tokens=decoded, scored_tokens=scored)
    return gaps


def _record(ours: Estimate, theirs: Estimate, a: Drawn, b: Drawn, pairing: Pairing | None) -> Gap:
    ranges = [terms.range_of(each.metric, each) for each in (ours, theirs)]
    within = _both(*ranges)
    record = Gap(
        ours.line or 0,
        ours.metric,
        unbiased=ours.unbiased and theirs.unbiased,
        warnings=list(dict.fromkeys(ours.warnings + theirs.warnings)),
        id=ours.id,
        source=ours.source,
        references=ours.references,
        group=ours.group,
        cluster=ours.cluster,
        prompt_sha256=ours.prompt_sha256,
        metric_range=list(within) if within and ours.metric_range else None,
        a_unfinished_mass=ours.unfinished_mass,
        b_unfinished_mass=theirs.unfinished_mass,
    )
    paired_by = "outputs" if pairing and ours.metric not in DEPEND_ON_SYSTEM else "rows"
    if terms.is_unknown(ours) or terms.is_unknown(theirs):
        term, middle = _unknown([ours.estimate, theirs.estimate], within)
        return _filled(dataclasses.replace(record, unbiased=False), term, middle, paired_by)
    if not (a.graded and b.graded and ours.metric in a.graded.values):
        return record
    if pairing is None or paired_by == "rows":
        middle = (np.array(ours.estimate) + theirs.estimate) / 2
        return _filled(record, _plain_gap(ours, theirs), middle, paired_by)
    values = a.graded.values[ours.metric], b.graded.values[ours.metric]
    seen = np.concatenate(
        [values[0].taken[a.graded.runs.valid], values[1].taken[b.graded.runs.valid]]
    )
    term, middle = overlap.gap(pairing.a, pairing.b, *values, within or assumed_range(seen))
    return _filled(record, term, middle, paired_by)


def _both(one: Range | None, other: Range | None) -> Range | None:
    return (min(one[0], other[0]), max(one[1], other[1])) if one and other else None


def _plain_gap(ours: Estimate, theirs: Estimate) -> Term:
    (_, one), (_, other) = (next(terms.terms_of(each)) for each in (ours, theirs))
    assert one is not None and other is not None
    gaps = Gaps.between([one], [other], shares_keys=False)
    bounds = gaps.bounds[0] if np.isfinite(gaps.bounds).any() else None
    figures = gaps.estimate[0], gaps.variance[0], float(gaps.freedom.min())
    return Term(*figures, gaps.excess[0], gaps.bracket[0], bounds, bias=gaps.bias[0])


def _unknown(estimates: Sequence[object], within: Range | None) -> tuple[Term, np.ndarray]:
    """A side with no figure is taken to be like the other, and could be anything."""
    known = [each for each in estimates if each is not None]
    middle = np.array(known[0] if known else np.mean(within or 0), float)
    span, zero = within[1] - within[0] if within else np.inf, np.zeros_like(middle)
    term = Term(zero, zero, math.inf, np.array([zero, zero]), np.array([zero - span, zero + span]))
    return term, middle


def _filled(record: Gap, term: Term, middle: np.ndarray, paired_by: str | None) -> Gap:
    """With the gap, and with a and b on either side of their `middle`."""
    a, b = middle + term.estimate / 2, middle - term.estimate / 2
    scale = Scale.of(terms.range_of(record.metric, record), np.array([a, b]))
    ends = np.transpose([part.each_interval(scale)[0] for part in Gaps.of([term]).components()])
    return dataclasses.replace(
        record,
        difference=as_figure(term.estimate),
        interval=as_pair(ends.reshape(2, *np.shape(middle))),
        a=as_figure(a),
        b=as_figure(b),
        term=terms.stored(term),
        paired_by=paired_by,
    )


def _moved(metric: str, a: Drawn, b: Drawn, pairing: Pairing) -> list[MovedOutput]:
    """Each text that was found, with its probability under each system."""
    grades: dict[Output, np.ndarray] = {}
    for drawn in (a, b):
        if drawn.graded and metric in drawn.graded.values and metric not in DEPEND_ON_SYSTEM:
            taken = drawn.graded.values[metric].taken[drawn.graded.runs.valid]
            grades.update(zip((output for output, _ in drawn.slots), taken, strict=True))
    by_text: dict[tuple[str, bool], MovedOutput] = {}
    for output, grade in grades.items():
        blank: MovedOutput = {"text": output.text, "a": 0.0, "b": 0.0, "grade": as_figure(grade)}
        moved = by_text.setdefault((output.text, bool(output.cut)), blank)
        moved["a"] += math.exp(pairing.under_a.get(output, -math.inf))
        moved["b"] += math.exp(pairing.under_b.get(output, -math.inf))
        if output.cut:
            moved["cut"] = True
    return list(by_text.values())


def _with_moved(record: Gap, outputs: Iterable[MovedOutput]) -> Gap:
    """With those that gained the most probability under b, and those that lost the most."""
    by_size = sorted(outputs, key=lambda output: abs(output["b"] - output["a"]))
    largest_of_each = {(each["text"], each.get("cut")): each for each in by_size}.values()
    distinct = sorted(largest_of_each, key=lambda output: -abs(output["b"] - output["a"]))
    gained = [output for output in distinct if output["b"] > output["a"]]
    lost = [output for output in distinct if output["b"] < output["a"]]
    return dataclasses.replace(record, gained=gained[:_MOST_MOVED], lost=lost[:_MOST_MOVED])


def pooled(visits: Sequence[Gap]) -> Gap:
    """One record from those of independent visits to one input. Each counts by its budget."""
    first, budgets = visits[0], np.array([visit.budget or 0 for visit in visits])
    if len(visits) == 1 or not budgets.any():
        return first
    shares = budgets / budgets.sum()

    def mean(name: str) -> np.ndarray:
        return np.tensordot(shares, [getattr(visit, name) or 0 for visit in visits], 1)

    def total(name: str) -> int | None:
        counts = [getattr(visit, name) for visit in visits]
        return None if None in counts else sum(counts)

    def stored(name: str) -> StoredTerm | None:
        parts = [getattr(visit, name) for visit in visits]
        return (
            terms.stored(_pooled(list(map(terms.restored, parts)), shares)) if all(parts) else None
        )

    record = dataclasses.replace(
        first,
        unbiased=all(visit.unbiased for visit in visits),
        warnings=list(dict.fromkeys(code for visit in visits for code in visit.warnings)),
        a_unfinished_mass=float(mean("a_unfinished_mass")) or None,
        b_unfinished_mass=float(mean("b_unfinished_mass")) or None,
        budget=int(budgets.sum()),
        kl=stored("kl"),
        total_variation=stored("total_variation"),
        decoded_tokens=total("decoded_tokens"),
        scored_tokens=total("scored_tokens"),
    )
    record = _with_moved(record, (each for visit in visits for each in visit.gained + visit.lost))
    term = _pooled([terms.restored(visit.term) for visit in visits if visit.term], shares)
    return _filled(record, term, (mean("a") + mean("b")) / 2, visits[-1].paired_by)


def _pooled(parts: Sequence[Term], shares: np.ndarray) -> Term:
    gaps = Gaps.of(parts)
    # Each visit's bounds always hold, so the narrowest do.
    bounds = np.array([gaps.bounds[:, 0].max(axis=0), gaps.bounds[:, 1].min(axis=0)])
    return Term(
        np.tensordot(shares, gaps.estimate, 1),
        np.tensordot(shares**2, gaps.variance, 1),
        float(gaps.freedom.min()),
        np.max([share**2 * part.excess for share, part in zip(shares, parts, strict=True)], axis=0),
        np.tensordot(shares, gaps.bracket, 1),
        bounds if np.isfinite(bounds).any() else None,
        bias=np.tensordot(shares, gaps.bias, 1),
    )
