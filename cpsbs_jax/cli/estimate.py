"""Expected BLEU, entropy or a metric of your own for each input, with an error bar."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cli import terminal, writing
from cpsbs_jax.cli.common import HostFlags, InputFlags, ModelFlags, OutputFlags
from cpsbs_jax.cli.run import Run
from cpsbs_jax.options import EstimateOptions
from cpsbs_jax.records.kinds import Estimate
from cpsbs_jax.strategies.named import METHODS
from cpsbs_jax.tasks.corpus import corpus_means
from cpsbs_jax.tasks.estimate import Estimating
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
        "A list of bleu, chrf, wer, entropy, length, module:function. By default entropy, and "
        "bleu if there are references.",
    )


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
    this.reads([files.input, *own.references])
    plan = Plan(own.method, own.estimator, own.metric, bool(own.references), options)
    sources, *streams = files.read(*own.references)
    references = list(zip(*streams, strict=True)) if streams else None
    metrics = list(dict.fromkeys(row.metric for row in plan.rows))
    this.settings |= {"method": own.method, "estimator": own.estimator, "metric": metrics}
    this.calls(metric=metrics, method=own.method)
    this.depends_on(input=sources, references=references)
    this.signs(metrics, options.tokenize, len(streams))
    model = this.load(loading, files, hosts)
    job = Estimating(model, sources, references, plan, this.decodes(options, model, files.encoding))
    this.hears(model, job.inputs)
    for reason in plan.skipped:
        terminal.say(f"note: {reason}")
    records: list[Estimate] = []

    def watch(record: Estimate) -> None:
        job.check_shapes([record])
        records.append(record)
        if np.ndim(record.estimate) and not this.corrections:
            this.corrections.append("each component of a vector has its own interval, or none")

    lines = writing.numbered(sources)
    writing.write(
        this, job, Estimate, lines, watch, lambda: {"corpus_means": corpus_means(records)}
    )
