"""Expected BLEU, entropy or a metric of your own for each input, with an error bar."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cpsbs_jax.cli import common, output, terminal, writing
from cpsbs_jax.cli.common import HostFlags, InputFlags, ModelFlags, OutputFlags
from cpsbs_jax.pipeline.estimating import DEFAULT_METHOD, ESTIMATORS, Estimating, corpus_means
from cpsbs_jax.pipeline.methods import METHODS, build_strategies
from cpsbs_jax.pipeline.options import Checked, EstimateOptions, option
from cpsbs_jax.pipeline.records import Estimate

_SAMPLERS = [name for name, strategy in METHODS.items() if strategy.weighted]


@dataclasses.dataclass(frozen=True)
class PlanFlags(Checked):
    references: Sequence[str] = option((), list, "Reference files, with commas between them.")
    method: Sequence[str] = option((DEFAULT_METHOD,), list, f"A list of {', '.join(_SAMPLERS)}.")
    estimator: Sequence[str] = option(("ht",), list, f"A list of {', '.join(ESTIMATORS)}.")
    metric: Sequence[str] | None = option(
        None,
        list,
        "A list of bleu, chrf, entropy, length, module:function. By default entropy, and bleu if "
        "there are references.",
    )


FLAGS = InputFlags, OutputFlags, ModelFlags, PlanFlags, EstimateOptions, HostFlags


def run(
    files: InputFlags,
    out: OutputFlags,
    loading: ModelFlags,
    plan: PlanFlags,
    options: EstimateOptions,
    hosts: HostFlags,
) -> None:
    output.check_outputs([out.output], [files.input, *plan.references])
    build_strategies(plan.method, options)  # a mistake is refused before the model loads
    sources, *streams = files.read(*plan.references)
    references = list(zip(*streams, strict=True)) if streams else None
    hosts.join()
    model = loading.load()
    options = common.for_library(options, model, files.encoding)
    job = Estimating(model, sources, references, plan.method, plan.estimator, plan.metric, options)
    for reason in job.skipped:
        terminal.say(f"note: {reason}")
    settings = {"command": "estimate", "method": plan.method, "estimator": plan.estimator}
    settings["metric"] = metrics = list(dict.fromkeys(row[2] for row in job.plan))
    settings |= common.describe_run(model, loading, options, input=sources, references=references)
    records: list[Estimate] = []

    def results() -> dict[str, Any]:
        signatures = common.signatures(metrics, options.tokenize, len(streams))
        return {"signatures": signatures, "corpus_means": corpus_means(records)}

    writing.write(job, Estimate, writing.numbered(sources), out, settings, records.extend, results)
