"""Expected BLEU, entropy or a metric of your own for each input, with an error bar."""

from cpsbs_jax.cli.common import EngineFlags, InputFlags, ReferenceFlags
from cpsbs_jax.cli.watching import watch
from cpsbs_jax.common.checked import listed
from cpsbs_jax.tasks.estimate.job import Estimating
from cpsbs_jax.tasks.estimate.options import EstimateOptions
from cpsbs_jax.tasks.estimate.plan import Plan

FLAGS = InputFlags, ReferenceFlags, EngineFlags, EstimateOptions


def run(
    files: InputFlags, gold: ReferenceFlags, engine: EngineFlags, options: EstimateOptions
) -> None:
    examples = files.examples(options, engine.chat, gold.references)
    if options.samples is None:
        Plan(options, examples or [])  # a mistake is refused before the model loads
    job = Estimating(engine.model_unless(options.samples, files), examples, options)
    sums_up = options.has_fields or options.budget is not None or "wer" in listed(options.metric)
    watch(job, sums_up=sums_up, data=files.input, references=gold.references)
