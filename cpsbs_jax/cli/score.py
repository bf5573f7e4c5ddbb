"""The log-probability of each target, given its input."""

import dataclasses

from cpsbs_jax.cli.common import EngineFlags, InputFlags
from cpsbs_jax.cli.watching import watch
from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.tasks.score import ScoreOptions, Scoring


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetFlags(Checked):
    targets: str | None = option(None, str, "The texts to score, one for each input.")


EXAMPLE = "cpsbs score --input=examples/demo.en --targets=examples/demo.fr"
COMMON = "input", "targets", "model", "chat", "output"
FLAGS = InputFlags, TargetFlags, EngineFlags, ScoreOptions


def run(files: InputFlags, texts: TargetFlags, engine: EngineFlags, options: ScoreOptions) -> None:
    if bool(texts.targets) == bool(options.table.references_field):
        raise ValueError("--targets is required, or else a table's --references_field")
    sources, beside = files.read(options.table, [texts.targets] if texts.targets else [])
    examples = examples_of(sources, None, options.table, engine.chat)
    targets = beside and [target for (target,) in beside]
    job = Scoring(engine.model_for(files), examples, targets, options)
    watch(job, data=files.input, targets=texts.targets)
