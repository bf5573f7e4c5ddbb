"""Means over the lines of a corpus."""

from collections.abc import Iterable

import numpy as np

from cpsbs_jax.estimators import error_bars
from cpsbs_jax.estimators.error_bars import ErrorBar
from cpsbs_jax.records.kinds import Estimate, Figure


def corpus_means(estimates: Iterable[Estimate]) -> list[Estimate]:
    """The mean over the non-blank lines, for each method, estimator and metric.

    Args:
        estimates: Records of `estimate`.

    Returns:
        Records whose `line` is None, with the lines' totals and warnings. The interval is Welch's,
        from Var = Σ Var(line) / lines².
    """
    groups: dict[tuple[str, str, str, bool], list[Estimate]] = {}
    for record in estimates:
        name = record.method, record.estimator, record.metric, record.unbiased
        groups.setdefault(name, []).extend([record] if record.values else [])
    return [_mean(name, lines) for name, lines in groups.items() if lines]


def _mean(name: tuple[str, str, str, bool], lines: list[Estimate]) -> Estimate:
    for record in lines:
        if np.shape(record.estimate) != np.shape(lines[0].estimate):
            raise ValueError(f"line {record.line}: {record.metric} has another length than before")
    bar = error_bars.corpus_error_bar([np.array(record.values) for record in lines])
    own = [code for code, applies in bar_warnings(bar).items() if applies]
    inherited = [code for record in lines for code in record.warnings]
    if "no_spread" not in own:
        inherited = ["partly_no_spread" if code == "no_spread" else code for code in inherited]
    dropped = [record.dropped_mass for record in lines if record.dropped_mass is not None]
    return Estimate(
        None,
        *name,
        *plain(bar),
        dropped_mass=float(np.mean(dropped)) if dropped else None,
        unfinished=sum(record.unfinished for record in lines),
        warnings=list(dict.fromkeys(own + inherited)),
    )


def bar_warnings(bar: ErrorBar) -> dict[str, bool]:
    single = bar.std_error is None
    lacks_interval = bar.interval is None or bool(np.isnan(bar.interval).any())
    return {"one_repeat": single, "no_spread": not single and lacks_interval}


def plain(bar: ErrorBar) -> tuple[Figure, Figure, Figure]:
    """The bar's parts as floats and lists, with None for NaN."""
    estimate, error, interval = (
        None if part is None else np.where(np.isnan(part), np.array(None), part).tolist()
        for part in bar
    )
    return estimate, error, interval
