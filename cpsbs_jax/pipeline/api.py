"""The text-level calls. `options` are the command's flags of the same names."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from cpsbs_jax.pipeline import choosing
from cpsbs_jax.pipeline.estimating import DEFAULT_METHOD, Estimating
from cpsbs_jax.pipeline.model import Model
from cpsbs_jax.pipeline.options import EstimateOptions, SampleOptions, ScoreOptions
from cpsbs_jax.pipeline.records import Decision, Estimate, Notices, Rescored, Sample, Score
from cpsbs_jax.pipeline.sampling import Sampling
from cpsbs_jax.pipeline.scoring import Scoring
from cpsbs_jax.text.metrics import Metric


def sample(
    model: Model, sources: Sequence[str], *, method: str = "cpsbs", **options: Any
) -> list[Sample]:
    """One record of k hypotheses for each source and repeat."""
    return _gather(Sampling(model, sources, method, SampleOptions.of(options))())


def score(
    model: Model,
    sources: Sequence[str],
    targets: Sequence[str],
    *,
    end_token: bool = True,
    **options: Any,
) -> list[Score]:
    """The log-probability of each target, followed by the end token, given its source."""
    return _gather(Scoring.of_text(model, sources, targets, ScoreOptions.of(options), end_token)())


def estimate(
    model: Model,
    sources: Sequence[str],
    references: Sequence[str | Sequence[str]] | None = None,
    *,
    method: str | Sequence[str] = DEFAULT_METHOD,
    estimator: str | Sequence[str] = "ht",
    metric: str | Metric | Sequence[str | Metric] | None = None,
    **options: Any,
) -> list[Estimate]:
    """One record for each source, method, estimator and metric, in that order.

    `references` has a string or a list of strings for each source. A metric is "bleu", "chrf",
    "entropy", "length", or `f(text, references)` with a number or a vector as its value. The
    default is entropy, after BLEU if there are references.
    """
    metrics = None if metric is None else _listed(metric)
    checked = EstimateOptions.of(options)
    job = Estimating(
        model, sources, references, _listed(method), _listed(estimator), metrics, checked
    )
    return _gather(job(), job.skipped)


def mbr(
    samples: Iterable[Sample], pseudo_references: Iterable[Sample] | None = None, **options: Any
) -> list[Decision]:
    """For each line, the sampled text with the highest expected `utility` (chrF by default).

    The expectation is over the `pseudo_references`, or else the samples themselves.
    """
    lines, checked = choosing.by_line(samples), choosing.MbrOptions.of(options)
    pools = {line[0].line: line for line in lines}
    if pseudo_references is not None:
        wanted = [(line[0].line, line[0].source) for line in lines]
        pools = choosing.match_references(wanted, pseudo_references)
    return [choosing.decide(line, pools[line[0].line], checked) for line in lines]


def rescore(
    samples: Iterable[Sample], scorers: Sequence[choosing.Scorer], *, top: int = 1
) -> list[Rescored]:
    """For each line, the sampled text with the highest weighted sum of the scorers."""
    return list(choosing.rescored(choosing.by_line(samples), scorers, top, ScoreOptions()))


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) or callable(value) else list(value)


def _gather(inputs: Iterable[list[Any]], notes: Sequence[str] = ()) -> list[Any]:
    records = [record for group in inputs for record in group]
    for message in [*notes, *Notices(records).messages()]:
        warnings.warn(message, stacklevel=3)
    return records
