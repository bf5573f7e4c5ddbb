"""The text-level calls. `options` are the command's flags of the same names."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

from cpsbs_jax.backends.loading import load_like
from cpsbs_jax.backends.model import Model, Source
from cpsbs_jax.calling import check_width, gather, listed, prepare, prepare_saved
from cpsbs_jax.keywords import (
    AnswersKeywords,
    DecodeKeywords,
    EstimateKeywords,
    MbrKeywords,
    SampleKeywords,
    ScoreCallKeywords,
    Table,
)
from cpsbs_jax.options import (
    CONSTRAINTS,
    AnswersOptions,
    EstimateOptions,
    MbrOptions,
    Options,
    SampleOptions,
    ScoreOptions,
)
from cpsbs_jax.records.kinds import Answers, Comparison, Decision, Estimate, Rescored, Sample, Score
from cpsbs_jax.records.reading import Stored, records_from
from cpsbs_jax.records.results import Results
from cpsbs_jax.strategies.named import Method, build_strategies
from cpsbs_jax.tasks.answer_records import Tally
from cpsbs_jax.tasks.answers import DEFAULT_METRIC, Answering, AnsweringSaved
from cpsbs_jax.tasks.compare import comparisons
from cpsbs_jax.tasks.estimate import Estimating, EstimatingSaved
from cpsbs_jax.tasks.estimate_plan import DEFAULT_METHOD, Plan
from cpsbs_jax.tasks.inputs import References
from cpsbs_jax.tasks.mbr import Deciding, by_line, ids_of
from cpsbs_jax.tasks.rescore import Rescoring, Scorer
from cpsbs_jax.tasks.sample import Sampling
from cpsbs_jax.tasks.score import Scoring
from cpsbs_jax.text.metrics import Metric

Sources = Sequence[Source] | Table


def sample(
    model: Model,
    sources: Sources,
    *,
    method: Method = "cpsbs",
    **options: Unpack[SampleKeywords],
) -> Results[Sample]:
    """K sequences with weights, such that Σ weight·f(y) estimates E[f(y)].

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: For each input its text, its chat messages, its token ids, or for a speech model
            its audio file. With `input_field` or `template`, a list of dicts or a DataFrame.
        method: A name, or your own `Strategy`: a class, which is built with `k`, or an instance.
        **options: The flags of `cpsbs sample`.

    Returns:
        One record for each source and repeat.
    """
    check_width([method], options)
    model, data, others = prepare(model, sources, None, options)
    return gather(
        Sampling(model, data.sources, method, SampleOptions.of(others)), data.id_by_line()
    )


def score(
    model: Model,
    sources: Sources,
    targets: Sequence[str | Sequence[int]] | None = None,
    *,
    end_token: bool = True,
    **options: Unpack[ScoreCallKeywords],
) -> Results[Score]:
    """log p(target | source) = Σ_t log p(y_t | source, y_<t), for each pair.

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: As for `sample`.
        targets: One text, or one list of token ids, for each source. A table has them in
            `references_field`.
        end_token: Whether the end token follows each target, and counts.
        **options: The flags of `cpsbs score`.
    """
    model, data, others = prepare(model, sources, None, options)
    if (targets is None) == (data.references is None):
        raise ValueError("give either targets or references_field")
    texts = data.targets() if targets is None else targets
    job = Scoring.of_text(model, data.sources, texts, ScoreOptions.of(others), end_token)
    return gather(job, data.id_by_line())


def estimate(
    model: Model | None = None,
    sources: Sources | None = None,
    references: References | None = None,
    *,
    method: Method | Sequence[Method] = DEFAULT_METHOD,
    estimator: str | Sequence[str] = "ht",
    metric: str | Metric | Sequence[str | Metric] | None = None,
    against: Model | str | os.PathLike[str] | None = None,
    samples: Stored[Sample] | None = None,
    **options: Unpack[EstimateKeywords],
) -> Results[Estimate]:
    """E[f(y)] = Σ p(y)·f(y) for each source, with a 95% interval.

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: As for `sample`.
        references: A string, or a list of strings, for each source.
        method: One sampler or several, as for `sample`.
        estimator: One or several of "ht", "normalized", "stepwise", "hindsight" and "frequency".
        metric: f, or several: a name, or `f(text, references)` with a number or a vector as its
            value. The default is entropy, after BLEU if there are references. A function whose
            first parameter is named `texts` gets all of an input's texts at once.
        against: For the metric "kl", the second model or its name.
        samples: In place of a model: records of `sample`, or their file.
        **options: The flags of `cpsbs estimate`.

    Returns:
        One record for each source, method, estimator and metric, in that order.
    """
    check_width(listed(method), options)
    named = listed(method), listed(estimator), None if metric is None else listed(metric)
    if samples is not None:
        saved, judges, others = prepare_saved(model, sources, references, samples, options)
        checked = EstimateOptions.of(others)
        plan = Plan(*named, judges, checked, saved.typical)
        return gather(EstimatingSaved(saved, plan, checked), saved.ids, plan.skipped)
    model, data, others = prepare(model, sources, references, options)
    checked = EstimateOptions.of(others)
    plan = Plan(*named, data.references is not None, checked)
    if isinstance(against, str | os.PathLike):
        against = load_like(model, against)
    job = Estimating(model, data.sources, data.references, plan, checked, against)
    return gather(job, data.id_by_line(), plan.skipped)


def answers(
    model: Model | None = None,
    sources: Sources | None = None,
    references: References | None = None,
    *,
    metric: str | Metric = DEFAULT_METRIC,
    samples: Stored[Sample] | None = None,
    **options: Unpack[AnswersKeywords],
) -> Results[Answers]:
    """For each source, each answer's probability Σ p(y)·[answer(y) = a], with a 95% interval.

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: As for `sample`.
        references: A gold answer, or a list of them, for each source. They add `correct`, the
            chance p of a right answer, and pass@k = 1 − (1 − p)^k.
        metric: What counts as right: "exact_match", "contains", or a function with values 0 and 1.
        samples: In place of a model: records of `sample`, or their file.
        **options: The flags of `cpsbs answers`.
    """
    if samples is not None:
        saved, judges, others = prepare_saved(model, sources, references, samples, options)
        tally = Tally(metric, AnswersOptions.of(others))
        return gather(AnsweringSaved(saved, tally, judges), saved.ids)
    model, data, others = prepare(model, sources, references, options)
    checked = AnswersOptions.of(others)
    return gather(Answering(model, data, Tally(metric, checked), checked), data.id_by_line())


def compare(
    a: Stored[Estimate] | Stored[Answers], b: Stored[Estimate] | Stored[Answers]
) -> Results[Comparison]:
    """For each metric, the mean over inputs of a − b, with intervals on these inputs and on others.

    Args:
        a: The records of `estimate` or `answers`, or their file.
        b: The same for another model or prompt. Inputs pair up by id, or else by line.
    """
    found, notes = comparisons(records_from(a), records_from(b))
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return Results(found)


def mbr(
    samples: Iterable[Sample],
    pseudo_references: Iterable[Sample] | None = None,
    **options: Unpack[MbrKeywords],
) -> Results[Decision]:
    """For each line, the sampled text y with the highest Σ_j w_j·utility(y, y_j) / Σ_j w_j.

    Args:
        samples: The candidates, from `sample` or `read_samples`.
        pseudo_references: The y_j with their weights; by default, the samples themselves.
        **options: `utility` (chrF by default), `top`, `tokenize`, and `aggregate`, which takes
            chrF or BLEU of the mean n-gram counts: linear in time, and biased.
    """
    lines = by_line(samples)
    job = Deciding.of_saved(lines, pseudo_references, MbrOptions.of(options))
    return gather(job, ids_of(lines))


def rescore(
    samples: Iterable[Sample], scorers: Sequence[Scorer], *, top: int = 1
) -> Results[Rescored]:
    """For each line, the sampled text with the highest Σ weight·log p over the scorers.

    Args:
        samples: The candidates, from `sample` or `read_samples`.
        scorers: The terms of the sum.
        top: How many of the best candidates a record lists.
    """
    lines = by_line(samples)
    return gather(Rescoring(lines, scorers, top, ScoreOptions()), ids_of(lines))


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

    check_width([method], options)
    checked = Options.of(options)
    for name in (
        "stop",
        "length_model",
        "coverage_penalty",
        "batch_size",
        "memory_gb",
        *CONSTRAINTS,
    ):
        if options.get(name) is not None:
            raise ValueError(f"custom_generate does not take {name}; see from_transformers")
    (strategy,) = build_strategies([method], vars(checked)).values()

    def decoding_method(model: object, input_ids: Any, **model_kwargs: Any) -> object:
        return generate(strategy, checked, set(options), model, input_ids, **model_kwargs)

    return decoding_method
