"""The text-level calls. `options` are the command's flags of the same names."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from cpsbs_jax.backends.loading import check_model
from cpsbs_jax.backends.model import Model, Source
from cpsbs_jax.keywords import (
    DecodeKeywords,
    EstimateKeywords,
    MbrKeywords,
    SampleKeywords,
    ScoreKeywords,
)
from cpsbs_jax.options import EstimateOptions, MbrOptions, Options, SampleOptions, ScoreOptions
from cpsbs_jax.records.kinds import Decision, Estimate, Rescored, Sample, Score
from cpsbs_jax.records.notices import Notices
from cpsbs_jax.strategies.named import Method, build_strategies, method_name
from cpsbs_jax.tasks.estimate import Estimating
from cpsbs_jax.tasks.estimate_plan import DEFAULT_METHOD, Plan
from cpsbs_jax.tasks.inputs import References
from cpsbs_jax.tasks.job import Job
from cpsbs_jax.tasks.mbr import Deciding, by_line
from cpsbs_jax.tasks.rescore import Rescoring, Scorer
from cpsbs_jax.tasks.sample import Sampling
from cpsbs_jax.tasks.score import Scoring
from cpsbs_jax.text.metrics import Metric
from cpsbs_jax.types import Strategy

Record = TypeVar("Record")


def sample(
    model: Model,
    sources: Sequence[Source],
    *,
    method: Method = "cpsbs",
    **options: Unpack[SampleKeywords],
) -> list[Sample]:
    """K sequences with weights, such that Σ weight·f(y) estimates E[f(y)].

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: For each input its text, its token ids, or for a speech model its audio file.
        method: A name, or your own `Strategy`: a class, which is built with `k`, or an instance.
        **options: The flags of `cpsbs sample`.

    Returns:
        One record for each source and repeat.
    """
    check_model(model)
    _check_width([method], options)
    return _gather(Sampling(model, sources, method, SampleOptions.of(options)))


def score(
    model: Model,
    sources: Sequence[Source],
    targets: Sequence[str | Sequence[int]],
    *,
    end_token: bool = True,
    **options: Unpack[ScoreKeywords],
) -> list[Score]:
    """log p(target | source) = Σ_t log p(y_t | source, y_<t), for each pair.

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: As for `sample`.
        targets: One text, or one list of token ids, for each source.
        end_token: Whether the end token follows each target, and counts.
        **options: The flags of `cpsbs score`.
    """
    check_model(model)
    return _gather(Scoring.of_text(model, sources, targets, ScoreOptions.of(options), end_token))


def estimate(
    model: Model,
    sources: Sequence[Source],
    references: References | None = None,
    *,
    method: Method | Sequence[Method] = DEFAULT_METHOD,
    estimator: str | Sequence[str] = "ht",
    metric: str | Metric | Sequence[str | Metric] | None = None,
    **options: Unpack[EstimateKeywords],
) -> list[Estimate]:
    """E[f(y)] = Σ p(y)·f(y) for each source, with a 95% interval.

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: As for `sample`.
        references: A string, or a list of strings, for each source.
        method: One sampler or several, as for `sample`.
        estimator: One or several of "ht", "normalized", "stepwise", "hindsight" and "frequency".
        metric: f, or several: a name, or `f(text, references)` with a number or a vector as its
            value. The default is entropy, after BLEU if there are references.
        **options: The flags of `cpsbs estimate`.

    Returns:
        One record for each source, method, estimator and metric, in that order.
    """
    check_model(model)
    _check_width(_listed(method), options)
    checked, metrics = EstimateOptions.of(options), None if metric is None else _listed(metric)
    plan = Plan(_listed(method), _listed(estimator), metrics, references is not None, checked)
    return _gather(Estimating(model, sources, references, plan, checked), plan.skipped)


def mbr(
    samples: Iterable[Sample],
    pseudo_references: Iterable[Sample] | None = None,
    **options: Unpack[MbrKeywords],
) -> list[Decision]:
    """For each line, the sampled text y with the highest Σ_j w_j·utility(y, y_j) / Σ_j w_j.

    Args:
        samples: The candidates, from `sample` or `read_samples`.
        pseudo_references: The y_j with their weights; by default, the samples themselves.
        **options: `utility` (chrF by default), `top` and `tokenize`.
    """
    job = Deciding.of_saved(by_line(samples), pseudo_references, MbrOptions.of(options))
    return _gather(job)


def rescore(
    samples: Iterable[Sample], scorers: Sequence[Scorer], *, top: int = 1
) -> list[Rescored]:
    """For each line, the sampled text with the highest Σ weight·log p over the scorers.

    Args:
        samples: The candidates, from `sample` or `read_samples`.
        scorers: The terms of the sum.
        top: How many of the best candidates a record lists.
    """
    return _gather(Rescoring(by_line(samples), scorers, top, ScoreOptions()))


def custom_generate(
    method: Method = "cpsbs", **options: Unpack[DecodeKeywords]
) -> Callable[..., Any]:
    """A decoding method for transformers: `model.generate(**inputs, custom_generate=...)`.

    `generate` then returns K rows of ids for each input, as its beam search does. With
    `return_dict_in_generate=True` it returns `sequences`, `log_probs` and `log_weights`.

    Args:
        method: As for `sample`.
        **options: `k`, `temperature`, `seed`, the truncations and the method's own options. The
            length limit is that of `generate`, unless `max_new_tokens` is given here.
    """
    from cpsbs_jax.backends.transformers.generate import generate

    _check_width([method], options)
    checked = Options.of(options)
    for name in ("stop", "length_model", "coverage_penalty", "batch_size", "memory_gb"):
        if options.get(name) is not None:
            raise ValueError(f"custom_generate does not take {name}; see from_transformers")
    (strategy,) = build_strategies([method], vars(checked)).values()

    def decoding_method(model: object, input_ids: Any, **model_kwargs: Any) -> object:
        return generate(strategy, checked, set(options), model, input_ids, **model_kwargs)

    return decoding_method


def _check_width(methods: Sequence[Method], options: Mapping[str, object]) -> None:
    for method in methods:
        if isinstance(method, Strategy) and options.get("k", method.k) != method.k:
            raise ValueError(
                f"k is {options['k']}, but this {method_name(method)} has k = {method.k}"
            )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _gather(job: Job[Record], notes: Sequence[str] = ()) -> list[Record]:
    records = [record for group in job() for record in group]
    for message in [*notes, *job.warnings, *Notices(records).messages()]:
        warnings.warn(message, stacklevel=3)
    return records
