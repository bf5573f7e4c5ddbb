"""Scores each side's outputs under the other system, where that can be done."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cpsbs_jax.estimators.overlap import Scored
from cpsbs_jax.tasks.versus.contender import Contender, Drawn, Output

# Of the rows that are scored together, so many have one output scored by its own system too.
_PROBES = 4
LogProbs = dict[Output, float]


class Pairing(NamedTuple):
    """One input's outputs, of both sides."""

    a: Scored
    b: Scored
    under_a: LogProbs
    under_b: LogProbs
    scored_tokens: int


def obstacle(a: Contender, b: Contender) -> str | None:
    """Why these two systems' outputs cannot be scored under both, if they cannot."""
    for side in (a, b):
        if not side.system.model.has_logits:
            return "a server does not give the probability of another system's output"
        if any(example.choices for example in side.examples):
            return "every option is scored, which leaves no noise to cancel"
        if side.system.is_greedy:
            return "a greedy output has no noise to cancel"
        if side.is_constrained:
            return "the total probability that meets a constraint is not known"
        if not side.strategy.unbiased:
            return "the method is biased"
        if side.needs_repeats and side.options.spending.repeats == 1:
            return "one run of this method has no error bar"
    if difference := a.system.model.tokenizer.difference_from(b.system.model.tokenizer):
        return f"the tokenizers differ: {difference}"
    return None


def paired(
    a: Contender, b: Contender, drawn: Mapping[int, tuple[Drawn, Drawn]]
) -> dict[int, Pairing]:
    """By line, from what a and b drew on each."""
    found_by_a = {line: dict(ours.slots) for line, (ours, _) in drawn.items()}
    found_by_b = {line: dict(theirs.slots) for line, (_, theirs) in drawn.items()}
    # Where one prompt opens a thought and the other does not, a text has two grades.
    unlike = {n for n in drawn if a.examples[n - 1].thought != b.examples[n - 1].thought}
    by_a, by_b = (
        _scores(a, found_by_a, found_by_b, unlike),
        _scores(b, found_by_b, found_by_a, unlike),
    )
    pairings = {}
    for line, (ours, theirs) in drawn.items():
        under_a, under_b = by_a.log_probs[line], by_b.log_probs[line]
        pairings[line] = Pairing(
            _scored(ours, {} if line in unlike else under_b, by_a.mismatch),
            _scored(theirs, {} if line in unlike else under_a, by_b.mismatch),
            under_a,
            under_b,
            by_a.tokens[line] + by_b.tokens[line],
        )
    return pairings


class _Scores(NamedTuple):
    """What one system makes of both sides' outputs. One that it could not give is left out."""

    log_probs: dict[int, LogProbs]
    mismatch: float
    tokens: collections.Counter[int]  # that it scored, by line


def _scores(
    system: Contender,
    ours: Mapping[int, LogProbs],
    theirs: Mapping[int, LogProbs],
    unlike: set[int],
) -> _Scores:
    """An output that the system drew itself needs no scoring."""
    asked = [
        (line, output)
        for line, outputs in theirs.items()
        for output in outputs
        if line not in unlike and output not in ours[line] and system.could_give(line, output)
    ]
    probes = _probes(ours)
    scores = system.log_probs(asked + probes)
    log_probs = {line: dict(outputs) for line, outputs in ours.items()}
    for (line, output), score in zip(asked, scores.tolist(), strict=False):
        log_probs[line][output] = score
    tokens: collections.Counter[int] = collections.Counter()
    for line, output in asked + probes:
        tokens[line] += len(output.tokens)
    as_drawn = [ours[line][output] for line, output in probes]
    return _Scores(log_probs, _mismatch(scores[len(asked) :], as_drawn), tokens)


def _probes(found: Mapping[int, LogProbs]) -> list[tuple[int, Output]]:
    """The longest output of a few lines, as rounding adds up over the tokens."""
    lines = [line for line, outputs in found.items() if outputs]
    chosen = lines[:: max(len(lines) // _PROBES, 1)][:_PROBES]
    return [(line, max(found[line], key=lambda output: len(output.tokens))) for line in chosen]


def _mismatch(scored: np.ndarray, as_drawn: Sequence[float]) -> float:
    """The root mean square. The tanh bounds it where a truncation's edge fell otherwise."""
    errors = 2 * np.tanh((scored - as_drawn) / 2)
    return float(np.sqrt(np.mean(errors**2))) if len(errors) else 0.0


def _scored(drawn: Drawn, under_other: LogProbs, mismatch: float) -> Scored:
    assert drawn.outputs is not None
    ratios = [log_prob - under_other.get(output, -np.inf) for output, log_prob in drawn.slots]
    return Scored(drawn.outputs.runs, drawn.outputs.table_of(ratios, 0.0), mismatch)
