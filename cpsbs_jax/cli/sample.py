"""K sequences for each input, with their weights."""

from cpsbs_jax.cli.common import EngineFlags, InputFlags
from cpsbs_jax.cli.watching import TextFlags, watch
from cpsbs_jax.tasks.sample import SampleOptions, Sampling

FLAGS = InputFlags, TextFlags, EngineFlags, SampleOptions


def run(files: InputFlags, text: TextFlags, engine: EngineFlags, options: SampleOptions) -> None:
    examples = files.examples(options, engine.chat)
    watch(Sampling(engine.model_for(files), examples, options), text.text_output, data=files.input)
