"""K sequences for each input, with their weights."""

from cpsbs_jax.cli.common import EngineFlags, InputFlags
from cpsbs_jax.cli.watching import TextFlags, watch
from cpsbs_jax.tasks.sample import SampleOptions, Sampling

EXAMPLE = "cpsbs sample --input=examples/demo.en --k=5 --temperature=0.3"
COMMON = "input", "model", "chat", "k", "temperature", "max_new_tokens", "output"
FLAGS = InputFlags, EngineFlags, SampleOptions, TextFlags


def run(files: InputFlags, engine: EngineFlags, options: SampleOptions, text: TextFlags) -> None:
    examples = files.examples(options.table, engine.chat)
    watch(Sampling(engine.model_for(files), examples, options), text.text_output, data=files.input)
