"""Expected BLEU, entropy or a metric of your own for each input, with an error bar."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cli import terminal, writing
from cpsbs_jax.cli.common import HostFlags, InputFlags, ModelFlags, OutputFlags, refuse_unused
from cpsbs_jax.cli.run import Run
from cpsbs_jax.options import FOR_SAVED_SAMPLES, EstimateOptions
from cpsbs_jax.records.kinds import Estimate
from cpsbs_jax.strategies.named import METHODS
from cpsbs_jax.tasks.corpus import corpus_means
from cpsbs_jax.tasks.estimate import Estimating, EstimatingSaved
from cpsbs_jax.tasks.estimate_plan import DEFAULT_METHOD, ESTIMATORS, Plan

_SAMPLERS = [name for name, strategy in METHODS.items() if strategy.weighted]


@dataclasses.dataclass(frozen=True)
class PlanFlags(Checked):
    references: Sequence[str] = option((), list, "Reference files, with commas between them.")
    method: Sequence[str] = option((DEFAULT_METHOD,), list, f"A list of {', '.join(_SAMPLERS)}.")
    estimator: Sequence[str] = option(("ht",), list, f"A list of {', '.join(ESTIMATORS)}.")
    metric: Sequence[str] | None = option(
        None,
        list,
        "A list of bleu, chrf, wer, exact_match, contains, f1, entropy, length, kl, probability, "
        "module:function. By default entropy, and bleu if there are references; "
        "under a constraint, probability.",
    )
    against: str | None = option(None, str, "The second model of kl: a hub name or a folder.")
    samples: str | None = option(None, str, "A file from `cpsbs sample`, in place of a model.")


FLAGS = InputFlags, OutputFlags, ModelFlags, PlanFlags, EstimateOptions, HostFlags


def run(
    files: InputFlags,
    out: OutputFlags,
    loading: ModelFlags,
    own: PlanFlags,
    options: EstimateOptions,
    hosts: HostFlags,
) -> None:
    this = Run("estimate", out)
    this.shows_summary = files.has_fields or options.budget is not None
    named = own.method, own.estimator, own.metric
    job: Estimating | EstimatingSaved
    if own.samples:
        refuse_unused(loading, hosts, options, keep=FOR_SAVED_SAMPLES)
        refuse_unused(own, keep=("references", "estimator", "metric", "samples"))
        saved, judges = this.read_saved(own.samples, files, own.references)
        plan = Plan(*named, judges, options, saved.typical)
        this.has(options)
        job, lines = EstimatingSaved(saved, plan, options), list(saved.sources)
    else:
        plan = Plan(*named, bool(own.references or files.references_field), options)
        data = this.read(files, own.references, loading.chat)
        this.depends_on(references=data.references)
        model, against = this.load(loading, files, hosts, data.chat), None
        if own.against:
            same = {"prefix": model.prefix, "chat": model.chat, **vars(model.reading)}
            against = loading.load(model=own.against, revision=None, **same)
            this.uses(against)
            this.settings |= {"against": own.against, "against_revision": against.fingerprint}
        options = this.decodes(options, model, files.encoding)
        job = Estimating(model, data.sources, data.references, plan, options, against)
        this.hears(model, job.inputs)
        lines = list(writing.numbered(data.sources))
    metrics = list(dict.fromkeys(row.metric for row in plan.rows))
    this.settings |= {"method": list(own.method), "estimator": own.estimator, "metric": metrics}
    this.calls(metric=metrics, method=own.method)
    this.signs(metrics, options.tokenize, max(len(own.references), 1))
    for reason in plan.skipped:
        terminal.say(f"note: {reason}")
    records: list[Estimate] = []

    def watch(record: Estimate) -> None:
        job.recorder.check_shapes([record])
        records.append(record)
        if np.ndim(record.estimate) and not this.corrections:
            this.corrections.append("each component of a vector has its own interval, or none")

    writing.write(
        this, job, Estimate, lines, watch, lambda: {"corpus_means": corpus_means(records)}
    )
