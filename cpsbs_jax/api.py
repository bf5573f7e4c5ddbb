"""The calls from text. Their `options` are the command's flags of the same names.

In the examples, `model` is `cpsbs_jax.load()`, which translates English to French.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from cpsbs_jax import signatures
from cpsbs_jax.data.example import Source
from cpsbs_jax.data.examples import References, Sources, examples_of
from cpsbs_jax.engines.loading import check_model
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records import paths
from cpsbs_jax.records.jsonl import Stored
from cpsbs_jax.records.kinds import (
    Answers,
    Comparison,
    Decision,
    Estimate,
    Gap,
    Rescored,
    Sample,
    Score,
)
from cpsbs_jax.records.results import Results
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.signatures import takes
from cpsbs_jax.strategies.options import Method
from cpsbs_jax.tasks import compare as comparing
from cpsbs_jax.tasks.answers.options import AnswersOptions
from cpsbs_jax.tasks.answers.recorder import AnswersRecorder
from cpsbs_jax.tasks.estimate.options import EstimateOptions
from cpsbs_jax.tasks.estimate.recorder import EstimateRecorder
from cpsbs_jax.tasks.job import Job, run
from cpsbs_jax.tasks.mbr import Deciding, MbrOptions
from cpsbs_jax.tasks.paired_runs import Graded
from cpsbs_jax.tasks.pipeline.job import Evaluation
from cpsbs_jax.tasks.rescore import RescoreOptions, Rescoring, Scorer
from cpsbs_jax.tasks.sample import SampleOptions, Sampling
from cpsbs_jax.tasks.score import ScoreOptions, Scoring
from cpsbs_jax.tasks.train.job import trained
from cpsbs_jax.tasks.train.options import TrainOptions
from cpsbs_jax.tasks.versus.entries import entries
from cpsbs_jax.tasks.versus.job import Versus

Result = TypeVar("Result")


@takes(signatures.SampleCall)
def sample(model: Model, sources: Sources, **options: object) -> Results[Sample]:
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

    Example:
        >>> (drawn,) = cpsbs_jax.sample(model, ["Thank you."], k=3, max_new_tokens=16)
        >>> len(drawn.hypotheses), drawn.best
        (3, 'Je vous remercie.')
    """
    checked = SampleOptions.of(options)
    examples = examples_of(sources, None, checked.table, check_model(model).chat)
    return _gather(Sampling(model, examples, checked))


@takes(signatures.ScoreCall)
def score(
    model: Model, sources: Sources, targets: Sequence[Source] | None = None, **options: object
) -> Results[Score]:
    """log p(target | source) = Σ_t log p(y_t | source, y_<t), for each pair.

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: As for `sample`.
        targets: One text, or one list of token ids, for each source. A table has them in
            `references_field`.
        **options: The flags of `cpsbs score`.

    Example:
        >>> right, wrong = cpsbs_jax.score(model, ["Thank you."] * 2, ["Merci.", "Bonjour."])
        >>> right.log_prob > wrong.log_prob
        True
    """
    checked = ScoreOptions.of(options)
    examples = examples_of(sources, None, checked.table, check_model(model).chat)
    return _gather(Scoring(model, examples, targets, checked))


@takes(signatures.EstimateCall)
def estimate(
    model: Model | None = None,
    sources: Sources | None = None,
    references: References | None = None,
    **options: object,
) -> Results[Estimate]:
    """E[f(y)] = Σ p(y)·f(y) for each source, with a 95% interval.

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: As for `sample`.
        references: A string, or a list of strings, for each source.
        **options: The flags of `cpsbs estimate`. `method`, `estimator` and `metric` each take one
            or several. A metric is a name, or `f(text, references)` with a number or a vector as
            its value. `samples`, in place of a model, takes records of `sample` or their file.
            `against` may be a model. With `lm_eval_task` there are no `sources`.

    Returns:
        One record for each source, method, estimator and metric, in that order.

    Example:
        >>> (record,) = cpsbs_jax.estimate(
        ...     model, ["Thank you."], ["Merci."], metric="chrf", k=3, repeats=1, max_new_tokens=16
        ... )
        >>> record.interval[0] < record.estimate < record.interval[1]
        True
    """
    checked = EstimateOptions.of(options)
    examples = examples_of(sources, references, checked.table, getattr(model, "chat", False))
    return _gather(Evaluation(model, examples, checked, EstimateRecorder))


@takes(signatures.AnswersCall)
def answers(
    model: Model | None = None,
    sources: Sources | None = None,
    references: References | None = None,
    **options: object,
) -> Results[Answers]:
    """For each source, each answer's probability Σ p(y)·[answer(y) = a], with a 95% interval.

    Args:
        model: From `load`, `from_transformers` or `from_flax`.
        sources: As for `sample`.
        references: A gold answer, or a list of them, for each source. They add `correct`, the
            chance p of a right answer, and pass@k = 1 − (1 − p)^k.
        **options: The flags of `cpsbs answers`. `metric` may be a function with the values 0
            and 1. `samples`, in place of a model, takes records of `sample` or their file.

    Example:
        >>> samples = [{"texts": ["Paris", "paris.", "Lyon", "Paris"]}]
        >>> (record,) = cpsbs_jax.answers(references=["Paris"], samples=samples)
        >>> record.majority, round(record.correct["estimate"], 2)
        ('paris', 0.75)
    """
    checked = AnswersOptions.of(options)
    examples = examples_of(sources, references, checked.table, getattr(model, "chat", False))
    return _gather(Evaluation(model, examples, checked, AnswersRecorder))


def compare(
    a: Stored[Graded],
    b: Stored[Graded],
    *more: Stored[Graded],
    metric: str | None = None,
    cluster_field: str | None = None,
    margin: float | None = None,
    on_these_inputs: bool = False,
    lower_is_better: bool = False,
    output: paths.Name | None = None,
    overwrite: bool = False,
    encoding: str = "utf-8",
) -> Results[Comparison]:
    """For each metric, the mean over inputs of a − b, with intervals on these inputs and on others.

    Args:
        a: The records of `estimate`, of `answers`, or of `mbr` with references; or their file.
            Or the path of a log of lm-eval or Inspect.
        b: The same for another model or prompt. Inputs pair up by id, or else by line.
        *more: Further runs, each of which is set against a. The intervals then hold all at once.
        metric: The one that comes first, and so decides.
        cluster_field: For logs: rows that agree in this field of their documents are one cluster.
        margin: With it, each run's first record has a `verdict`: "pass" if it is worse than a by
            less than this, "fail" if by more, and "undecided" if the interval allows both.
        on_these_inputs: The verdict goes by `interval`, and not by `interval_over_inputs`.
        lower_is_better: For a first metric whose better side is not known.
        output: A file to write the records to as well.
        overwrite: Whether to replace that file, if it holds something else.
        encoding: That of the runs' files.

    Returns:
        One record for each run after the first and each metric, in that order.

    Example:
        >>> a = cpsbs_jax.answers(references=["Paris"], samples=[{"texts": ["Paris", "Paris"]}])
        >>> b = cpsbs_jax.answers(references=["Paris"], samples=[{"texts": ["Paris", "Lyon"]}])
        >>> round(cpsbs_jax.compare(a, b)[0].difference, 2)
        0.5
    """
    given = {
        "metric": metric,
        "cluster_field": cluster_field,
        "margin": margin,
        "on_these_inputs": on_these_inputs,
        "lower_is_better": lower_is_better,
        "output": output,
        "overwrite": overwrite,
        "encoding": encoding,
    }
    records, notes = comparing.compare([a, b, *more], comparing.CompareOptions.of(given))
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return Results(records)


@takes(signatures.VersusCall)
def versus(
    model: Model,
    sources: Sources | None = None,
    references: References | None = None,
    *,
    variant: Mapping[str, object],
    **options: object,
) -> Results[Gap]:
    """a − b = Σ (p(y) − q(y))·f(y) for two systems, with each output scored under both.

    Args:
        model: That of a.
        sources: As for `sample`.
        references: A string, or a list of strings, for each source.
        variant: What differs for b: another loaded `model`, or options that decide the prompt or
            the distribution. None puts one back to its default.
        **options: The flags of `cpsbs versus`. With `margin`, it stops once the verdict is clear.

    Returns:
        One record for each source that was reached, and each metric. The result's `comparisons`
        has each metric's mean gap, and on the first of them any `verdict`.

    Example:
        >>> result = cpsbs_jax.versus(
        ...     model, ["Thank you."], ["Merci."], variant={"temperature": 0.5}, max_new_tokens=16
        ... )
        >>> (gap,) = result.comparisons
        >>> gap.paired_by, gap.interval[1] < 0
        ('outputs', True)
    """
    return _gather(Versus(*entries(model, sources, references, variant, options)))


@takes(signatures.MbrCall)
def mbr(
    samples: Stored[Sample],
    pseudo_references: Stored[Sample] | None = None,
    references: References | None = None,
    sources: Sources | None = None,
    **options: object,
) -> Results[Decision]:
    """For each line, the sampled text y with the highest Σ_j w_j·utility(y, y_j) / Σ_j w_j.

    Args:
        samples: The candidates: records of `sample`, or their file.
        pseudo_references: The y_j with their weights; by default, the samples themselves.
        references: For each line. `corpus_means` then gives the choices' corpus BLEU and chrF.
        sources: In their place, the table that was sampled, with its `references_field`.
        **options: `utility` (chrF by default), `top`, `tokenize`, and `aggregate`, which takes
            chrF or BLEU of the mean n-gram counts: linear in time, and biased.

    Example:
        >>> samples = [{"texts": ["Merci bien.", "Merci beaucoup.", "Merci beaucoup !", "Non."]}]
        >>> cpsbs_jax.mbr(samples)[0].text
        'Merci beaucoup.'
    """
    checked = MbrOptions.of(options)
    saved = Saved(samples, checked.table.encoding)
    saved.pair_with(examples_of(sources, references, checked.table), checked.table)
    return _gather(Deciding(saved, pseudo_references, checked))


@takes(signatures.RescoreCall)
def rescore(
    samples: Stored[Sample], scorers: Sequence[Scorer], **options: object
) -> Results[Rescored]:
    """For each line, the sampled text with the highest Σ weight·log p over the scorers.

    Args:
        samples: The candidates: records of `sample`, or their file.
        scorers: The terms of the sum.
        **options: `top` is how many of the best candidates a record lists.

    Example:
        >>> samples = cpsbs_jax.sample(model, ["Thank you."], k=3, max_new_tokens=16)
        >>> cpsbs_jax.rescore(samples, [cpsbs_jax.Scorer(model)])[0].text
        'Je vous remercie.'
    """
    checked = RescoreOptions.of(options)
    return _gather(Rescoring(Saved(samples, checked.files.encoding), scorers, checked))


@takes(signatures.TrainCall)
def train(
    model: Model, sources: Sources, references: References | None = None, **options: object
) -> Model:
    """A copy of the model, fine-tuned so that its samples get a higher reward, or by another loss.

    Args:
        model: From `load`, on the Flax back end. It stays as it was.
        sources: As for `sample`.
        references: As for `estimate`. A reward of your own, given as `metric`, needs none.
        **options: The flags of `cpsbs train`. `eval_input` and `eval_references` are given as
            `sources` and `references` are. With `output`, the model, the log and the checkpoints
            are also written to that folder, and the same call again goes on from it.

    Example:
        >>> pair = ["Thank you."], ["Merci bien."]
        >>> tuned = cpsbs_jax.train(model, *pair, loss="likelihood", steps=1)
        >>> cpsbs_jax.score(tuned, *pair)[0].log_prob > cpsbs_jax.score(model, *pair)[0].log_prob
        True
    """
    return trained(check_model(model), sources, references, TrainOptions.of(options))


@takes(signatures.GenerateCall)
def custom_generate(method: Method | None = None, **options: object) -> Callable[..., object]:
    """A decoding method for transformers: `model.generate(**inputs, custom_generate=...)`.

    `generate` then returns K rows of ids for each input, as its beam search does. With
    `return_dict_in_generate=True` it returns `sequences`, `log_probs` and `log_weights`.

    Args:
        method: As for `sample`.
        **options: `k`, `temperature`, `seed`, the truncations and the method's own options. The
            length limit is that of `generate`, unless `max_new_tokens` is given here. With no
            `seed`, each call draws afresh, and follows `torch.manual_seed`.

    Example:
        >>> import transformers
        >>> t5 = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
        >>> tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
        >>> inputs = tokenizer("translate English to French: Thank you.", return_tensors="pt")
        >>> method = cpsbs_jax.custom_generate(k=3, seed=0)
        >>> len(t5.generate(**inputs, custom_generate=method, max_new_tokens=16))
        3
    """
    from cpsbs_jax.engines.torch.generate import GenerateOptions, decoding_method

    return decoding_method(GenerateOptions.of(options | ({"method": method} if method else {})))


class _Gathered(list):
    """The `Listener` of a call."""

    def kept(self, record: object) -> None:
        self.append(record)

    def start(self, lines: int, done: int, known: Sequence[str]) -> None:
        for message in known:  # before the work, which its user may then want to stop
            warnings.warn(message, stacklevel=6)

    def add(self, records: list, done: int) -> None:
        self.extend(records)


def _gather(job: Job[Result]) -> Results[Result]:
    records = _Gathered()
    outcome = run(job, records)
    for message in outcome.warnings:
        warnings.warn(message, stacklevel=3)
    results = Results(records)
    results.notes = outcome.notes
    return results
