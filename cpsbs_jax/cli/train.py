"""Fine-tunes a model for the search that it will meet, into a folder that --model loads."""

import contextlib
import dataclasses
from collections.abc import Sequence

from cpsbs_jax.cli import terminal
from cpsbs_jax.cli.common import InputFlags, ModelFlags, ReferenceFlags
from cpsbs_jax.common import storage
from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.stored import Unsupported
from cpsbs_jax.records.words import cut_outputs
from cpsbs_jax.tasks.train.folder import TrainFolder
from cpsbs_jax.tasks.train.job import Entry, TrainingRun
from cpsbs_jax.tasks.train.options import TrainOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFlags(Checked):
    title = "Checkpoints"
    output: str | None = option(None, str, "A new folder for the model and its checkpoints.")
    steps: int = option(100, int, "Updates in all.", 1)
    checkpoint_every: int = option(50, int, "Steps between checkpoints.", 1)
    eval_input: str | None = option(None, str, "Held-out sources, scored at each checkpoint.")
    eval_references: Sequence[str] = option((), list, "Their reference files.")


EXAMPLE = "cpsbs train --input=examples/demo.en --references=examples/demo.fr --output=tuned"
COMMON = "input", "references", "model", "output", "metric", "steps", "learning_rate"
FLAGS = InputFlags, ReferenceFlags, ModelFlags, RunFlags, TrainOptions


def run(
    files: InputFlags,
    gold: ReferenceFlags,
    loading: ModelFlags,
    keeping: RunFlags,
    options: TrainOptions,
) -> None:
    files.required()
    if not keeping.output or bool(gold.references) == bool(options.table.references_field):
        raise ValueError("train needs --output, and one of --references and --references_field")
    if (
        bool(keeping.eval_input) != bool(keeping.eval_references)
        and not options.table.references_field
    ):
        raise ValueError("--eval_input and --eval_references go together")
    _check_trainable(loading)
    folder = TrainFolder(keeping.output)
    examples = files.examples(options.table, loading.chat, gold.references) or []
    held_out = None
    if keeping.eval_input:
        others = dataclasses.replace(files, input=keeping.eval_input)
        held_out = others.examples(options.table, loading.chat, keeping.eval_references)
    with storage.alone_with(folder.path):
        job = TrainingRun(loading.load(), examples, options, folder)
        if job.state.step > keeping.steps:
            raise ValueError(f"{keeping.output} is already at step {job.state.step}, past --steps")
        if job.state.step == keeping.steps:
            job.warnings.append(
                f"{keeping.output} is at step {keeping.steps} already, so nothing was trained"
            )
        for message in job.warnings:
            terminal.warn_at_start(message)
        bar = terminal.progress(keeping.steps, job.state.step, "step")
        with bar, contextlib.closing(job.training.metrics.graders):
            for entry in job.run(keeping.steps, keeping.checkpoint_every, held_out):
                if "held_out" in entry:
                    terminal.say(_describe(entry, options))
                else:
                    bar.set_postfix(entry, refresh=False)
                    bar.update()
    if cut := sum(entry.get("unfinished", 0) for entry in job.log):
        terminal.say(f"warning: {cut_outputs(cut)}")
    terminal.say(f"wrote {keeping.output} after {job.state.step} steps")


def _check_trainable(loading: ModelFlags) -> None:
    """Before any weights are downloaded."""
    if loading.dtype != "float32":
        raise ValueError("training needs --dtype=float32: bfloat16 would round the updates away")
    if loading.backend == "transformers":
        raise ValueError("training needs the flax back end, and --backend is transformers")
    try:
        Checkpoint.find(loading.model, loading.revision, weights=False).check_supported()
    except Unsupported as error:
        raise ValueError(f"training needs the flax back end, and there {error}") from None


def _describe(entry: Entry, options: TrainOptions) -> str:
    interval = " ({:.2f} to {:.2f})".format(*entry["interval"]) if entry["interval"] else ""
    value = f"{entry['held_out']:.2f}{interval}"
    return f"step {entry['step']}: held-out expected {options.grading.metric} {value}"
