"""Each input's distribution over answers, the chance of a right one, and pass@k."""

from cpsbs_jax.cli.common import EngineFlags, InputFlags, ReferenceFlags
from cpsbs_jax.cli.watching import watch
from cpsbs_jax.tasks.answers.job import Answering
from cpsbs_jax.tasks.answers.options import AnswersOptions
from cpsbs_jax.tasks.answers.tally import Tally

FLAGS = InputFlags, ReferenceFlags, EngineFlags, AnswersOptions


def run(
    files: InputFlags, gold: ReferenceFlags, engine: EngineFlags, options: AnswersOptions
) -> None:
    Tally(options)  # a mistake is refused before the model loads
    examples = files.examples(options, engine.chat, gold.references)
    job = Answering(engine.model_unless(options.samples, files), examples, options)
    watch(job, sums_up=True, data=files.input, references=gold.references)
