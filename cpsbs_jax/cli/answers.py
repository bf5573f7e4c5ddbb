"""Each input's distribution over answers, the chance of a right one, and pass@k."""

from cpsbs_jax.cli.common import EngineFlags, InputFlags, ReferenceFlags
from cpsbs_jax.cli.watching import watch
from cpsbs_jax.tasks.answers.options import AnswersOptions
from cpsbs_jax.tasks.answers.recorder import AnswersRecorder
from cpsbs_jax.tasks.pipeline.job import Evaluation

EXAMPLE = (
    "cpsbs answers --model=google/flan-t5-small --input=examples/questions.csv \\\n"
    "    --input_field=question --references_field=answers --max_new_tokens=16 --budget=16"
)
COMMON = (
    "input",
    "input_field",
    "references_field",
    "model",
    "chat",
    "budget",
    "temperature",
    "output",
)
FLAGS = InputFlags, ReferenceFlags, EngineFlags, AnswersOptions


def run(
    files: InputFlags, gold: ReferenceFlags, engine: EngineFlags, options: AnswersOptions
) -> None:
    AnswersRecorder(options, [], None)  # refuses a mistake before the model loads
    examples = files.examples(options.table, engine.chat, gold.references)
    model = engine.model_unless(options.saved.samples, files)
    job = Evaluation(model, examples, options, AnswersRecorder)
    watch(job, sums_up=True, data=files.input, references=gold.references)
