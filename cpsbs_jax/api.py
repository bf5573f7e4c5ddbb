"""The calls from text. Their `options` are the command's flags of the same names."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from cpsbs_jax.data.examples import References, Sources, examples_of
from cpsbs_jax.engines.loading import check_model
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import DecodeOptions
from cpsbs_jax.records import paths
from cpsbs_jax.records.jsonl import Stored
from cpsbs_jax.records.kinds import Answers, Comparison, Decision, Estimate, Rescored, Sample, Score
from cpsbs_jax.records.results import Results
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.strategies.named import Method
from cpsbs_jax.tasks import compare as comparing
from cpsbs_jax.tasks.answers.job import Answering
from cpsbs_jax.tasks.answers.options import AnswersOptions
from cpsbs_jax.tasks.estimate.job import Estimating
from cpsbs_jax.tasks.estimate.options import EstimateOptions
from cpsbs_jax.tasks.job import Job, run
from cpsbs_jax.tasks.mbr import Deciding, MbrOptions
from cpsbs_jax.tasks.rescore import RescoreOptions, Rescoring, Scorer
from cpsbs_jax.tasks.sample import SampleOptions, Sampling
from cpsbs_jax.tasks.score import ScoreOptions, Scoring

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _takes(
    fields: Callable[Arguments, object],
) -> Callable[[Callable[..., Result]], Callable[Arguments, Result]]:
    """Tells editors and type checkers that a call's arguments are the fields of a dataclass."""
    return lambda call: call


@dataclasses.dataclass(frozen=True)
class _SampleCall(SampleOptions):
    model: Model
    sources: Sources


@_takes(_SampleCall)
def sample(model: Model, sources: Sources, **options: Any) -> Results[Sample]:
    """K sequences with weights, such that Σ weight·f(y) estimates E[f(y)].

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: For each input its text, its chat messages, its token ids, or for a speech model
            its audio file. With `input_field` or `template`, a list of dicts or a DataFrame.
        **options: The flags of `cpsbs sample`. `method` may also be your own `Strategy`: a class,
            which is built with `k`, or an instance. With `output`, the records are also written to
            that file as they are made, and the same call again goes on from it.

    Returns:
        One record for each source and repeat.
    """
    checked = SampleOptions.of(options)
    examples = examples_of(sources, None, checked, check_model(model).chat)
    return _gather(Sampling(model, examples, checked))


@dataclasses.dataclass(frozen=True)
class _ScoreCall(ScoreOptions):
    model: Model
    sources: Sources
    targets: Sequence[str | Sequence[int]] | None = None


@_takes(_ScoreCall)
def score(model: Model, sources: Sources, targets: Any = None, **options: Any) -> Results[Score]:
    """log p(target | source) = Σ_t log p(y_t | source, y_<t), for each pair.

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: As for `sample`.
        targets: One text, or one list of token ids, for each source. A table has them in
            `references_field`.
        **options: The flags of `cpsbs score`.
    """
    checked = ScoreOptions.of(options)
    examples = examples_of(sources, None, checked, check_model(model).chat)
    return _gather(Scoring(model, examples, targets, checked))


@dataclasses.dataclass(frozen=True)
class _Graded:
    model: Model | None = None
    sources: Sources | None = None
    references: References | None = None


@dataclasses.dataclass(frozen=True)
class _EstimateCall(_Graded, EstimateOptions): ...


@_takes(_EstimateCall)
def estimate(
    model: Model | None = None,
    sources: Sources | None = None,
    references: References | None = None,
    **options: Any,
) -> Results[Estimate]:
    """E[f(y)] = Σ p(y)·f(y) for each source, with a 95% interval.

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: As for `sample`.
        references: A string, or a list of strings, for each source.
        **options: The flags of `cpsbs estimate`. `method`, `estimator` and `metric` each take one
            or several. A metric is a name, or `f(text, references)` with a number or a vector as
            its value. `samples`, in place of a model, takes records of `sample` or their file.
            `against` may be a model.

    Returns:
        One record for each source, method, estimator and metric, in that order.
    """
    checked = EstimateOptions.of(options)
    examples = examples_of(sources, references, checked, getattr(model, "chat", False))
    return _gather(Estimating(model, examples, checked))


@dataclasses.dataclass(frozen=True)
class _AnswersCall(_Graded, AnswersOptions): ...


@_takes(_AnswersCall)
def answers(
    model: Model | None = None,
    sources: Sources | None = None,
    references: References | None = None,
    **options: Any,
) -> Results[Answers]:
    """For each source, each answer's probability Σ p(y)·[answer(y) = a], with a 95% interval.

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: As for `sample`.
        references: A gold answer, or a list of them, for each source. They add `correct`, the
            chance p of a right answer, and pass@k = 1 − (1 − p)^k.
        **options: The flags of `cpsbs answers`. `metric` may be a function with the values 0
            and 1. `samples`, in place of a model, takes records of `sample` or their file.
    """
    checked = AnswersOptions.of(options)
    examples = examples_of(sources, references, checked, getattr(model, "chat", False))
    return _gather(Answering(model, examples, checked))


def compare(
    a: Stored[Estimate | Answers | Decision],
    b: Stored[Estimate | Answers | Decision],
    *,
    output: paths.Name | None = None,
    overwrite: bool = False,
    encoding: str = "utf-8",
) -> Results[Comparison]:
    """For each metric, the mean over inputs of a − b, with intervals on these inputs and on others.

    Args:
        a: The records of `estimate`, of `answers`, or of `mbr` with references; or their file.
        b: The same for another model or prompt. Inputs pair up by id, or else by line.
        output: A file to write the records to as well.
        overwrite: Whether to replace that file, if it holds something else.
        encoding: That of the two files.
    """
    found, notes = comparing.compare(a, b, output, encoding, overwrite)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return Results(found)


@dataclasses.dataclass(frozen=True)
class _MbrCall(MbrOptions):
    samples: Stored[Sample]
    pseudo_references: Stored[Sample] | None = None
    references: References | None = None
    sources: Sources | None = None


@_takes(_MbrCall)
def mbr(
    samples: Stored[Sample],
    pseudo_references: Stored[Sample] | None = None,
    references: References | None = None,
    sources: Sources | None = None,
    **options: Any,
) -> Results[Decision]:
    """For each line, the sampled text y with the highest Σ_j w_j·utility(y, y_j) / Σ_j w_j.

    Args:
        samples: The candidates: records of `sample`, or their file.
        pseudo_references: The y_j with their weights; by default, the samples themselves.
        references: For each line. `corpus_means` then gives the choices' corpus BLEU and chrF.
        sources: In their place, the table that was sampled, with its `references_field`.
        **options: `utility` (chrF by default), `top`, `tokenize`, and `aggregate`, which takes
            chrF or BLEU of the mean n-gram counts: linear in time, and biased.
    """
    checked = MbrOptions.of(options)
    saved = Saved(samples, checked.encoding)
    saved.pair_with(examples_of(sources, references, checked))
    return _gather(Deciding(saved, pseudo_references, checked))


@dataclasses.dataclass(frozen=True)
class _RescoreCall(RescoreOptions):
    samples: Stored[Sample]
    scorers: Sequence[Scorer]


@_takes(_RescoreCall)
def rescore(
    samples: Stored[Sample], scorers: Sequence[Scorer], **options: Any
) -> Results[Rescored]:
    """For each line, the sampled text with the highest Σ weight·log p over the scorers.

    Args:
        samples: The candidates: records of `sample`, or their file.
        scorers: The terms of the sum.
        **options: `top` is how many of the best candidates a record lists.
    """
    checked = RescoreOptions.of(options)
    return _gather(Rescoring(Saved(samples, checked.encoding), scorers, checked))


@dataclasses.dataclass(frozen=True)
class _GenerateCall(DecodeOptions):
    method: Method | None = None


@_takes(_GenerateCall)
def custom_generate(method: Method | None = None, **options: Any) -> Callable[..., Any]:
    """A decoding method for transformers: `model.generate(**inputs, custom_generate=...)`.

    `generate` then returns K rows of ids for each input, as its beam search does. With
    `return_dict_in_generate=True` it returns `sequences`, `log_probs` and `log_weights`.

    Args:
        method: As for `sample`.
        **options: `k`, `temperature`, `seed`, the truncations and the method's own options. The
            length limit is that of `generate`, unless `max_new_tokens` is given here. With no
            `seed`, each call draws afresh, and follows `torch.manual_seed`.
    """
    from cpsbs_jax.engines.torch.generate import decoding_method

    return decoding_method(method, DecodeOptions.of(options))


class _Gathered(list):
    """The `Listener` of a call."""

    warnings: Sequence[str] = ()

    def kept(self, record: object) -> None:
        self.append(record)

    def start(self, lines: int, done: int, warnings: Sequence[str]) -> None:
        self.warnings = warnings

    def add(self, records: list, done: int) -> None:
        self.extend(records)


def _gather(job: Job[Result]) -> Results[Result]:
    records = _Gathered()
    outcome = run(job, records)
    for message in [*records.warnings, *outcome.warnings]:
        warnings.warn(message, stacklevel=3)
    results = Results(records)
    results.notes = outcome.notes
    return results
