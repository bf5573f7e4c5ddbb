"""Fine-tunes a model for the search that it will meet, into a folder that --model loads."""

import dataclasses
from collections.abc import Sequence

from cpsbs_jax.cli import terminal
from cpsbs_jax.cli.common import InputFlags, ModelFlags, ReferenceFlags
from cpsbs_jax.common import storage
from cpsbs_jax.common.checked import option
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.stored import Unsupported
from cpsbs_jax.records.words import cut_outputs
from cpsbs_jax.tasks.train.folder import TrainFolder
from cpsbs_jax.tasks.train.job import Entry, TrainingRun
from cpsbs_jax.tasks.train.options import TrainOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFlags(TableOptions, ReferenceFlags):
    output: str | None = option(None, str, "A new folder for the model and its checkpoints.")
    resume: bool = option(False, bool, "Go on from that folder's checkpoint. That is the default.")
    steps: int = option(100, int, "Updates in all.", 1)
    checkpoint_every: int = option(50, int, "Steps between checkpoints.", 1)
    eval_input: str | None = option(None, str, "Held-out sources, scored at each checkpoint.")
    eval_references: Sequence[str] = option((), list, "Their reference files.")

    lacks = (
        "choices_field",
        "letters",
        "gold_as",
        "regex_field",
        "json_schema_field",
        "group_field",
    )


FLAGS = InputFlags, RunFlags, ModelFlags, TrainOptions


def run(files: InputFlags, own: RunFlags, loading: ModelFlags, options: TrainOptions) -> None:
    files.required()
    if not own.output or bool(own.references) == bool(own.references_field):
        raise ValueError("train needs --output, and one of --references and --references_field")
    if bool(own.eval_input) != bool(own.eval_references) and not own.references_field:
        raise ValueError("--eval_input and --eval_references go together")
    _check_trainable(loading)
    folder = TrainFolder(own.output)
    examples = files.examples(own, loading.chat, own.references) or []
    held_out = None
    if own.eval_input:
        others = dataclasses.replace(files, input=own.eval_input)
        held_out = others.examples(own, loading.chat, own.eval_references)
    with storage.alone_with(folder.path):
        job = TrainingRun(loading.load(), examples, options, folder)
        if job.state.step > own.steps:
            raise ValueError(f"{own.output} is already at step {job.state.step}, past --steps")
        for message in job.warnings:
            terminal.warn_at_start(message)
        with terminal.progress(own.steps, job.state.step, "step") as bar:
            for entry in job.run(own.steps, own.checkpoint_every, held_out):
                if "held_out" in entry:
                    terminal.say(_describe(entry, options))
                else:
                    bar.set_postfix(entry, refresh=False)
                    bar.update()
    if cut := sum(entry.get("unfinished", 0) for entry in job.log):
        terminal.say(f"warning: {cut_outputs(cut)}")
    terminal.say(f"wrote {own.output} after {job.state.step} steps")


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
    return f"step {entry['step']}: held-out expected {options.metric} {value}"
