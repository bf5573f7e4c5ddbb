"""Expected BLEU, entropy or a metric of your own for each input, with an error bar."""

from cpsbs_jax.cli.common import EngineFlags, InputFlags, ReferenceFlags
from cpsbs_jax.cli.watching import watch
from cpsbs_jax.common.checked import listed
from cpsbs_jax.tasks.estimate.options import EstimateOptions
from cpsbs_jax.tasks.estimate.recorder import EstimateRecorder
from cpsbs_jax.tasks.pipeline.job import Evaluation

EXAMPLE = "cpsbs estimate --input=examples/demo.en --references=examples/demo.fr --budget=16"
COMMON = "input", "references", "model", "chat", "metric", "budget", "temperature", "output"
FLAGS = InputFlags, ReferenceFlags, EngineFlags, EstimateOptions


def run(
    files: InputFlags, gold: ReferenceFlags, engine: EngineFlags, options: EstimateOptions
) -> None:
    if options.has_task:
        files.refuse_beside_a_task(gold.references)
        watch(Evaluation(engine.model_for(None), None, options, EstimateRecorder), sums_up=True)
        return
    examples, samples = (
        files.examples(options.table, engine.chat, gold.references),
        options.saved.samples,
    )
    if samples is None:
        EstimateRecorder(options, examples or [], None)  # refuses a mistake before the model loads
    job = Evaluation(engine.model_unless(samples, files), examples, options, EstimateRecorder)
    has_budget = options.spending.budget is not None
    sums_up = options.table.has_fields or has_budget or "wer" in listed(options.grading.metric)
    watch(job, sums_up=sums_up, data=files.input, references=gold.references)
