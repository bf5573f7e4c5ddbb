"""Fine-tunes a model on a reward or on references, into a folder that --model loads."""

import dataclasses
from typing import cast

from cpsbs_jax.cli import terminal
from cpsbs_jax.cli.common import InputFlags, ModelFlags, ReferenceFlags
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.stored import Unsupported
from cpsbs_jax.tasks.train.folder import TrainFolder
from cpsbs_jax.tasks.train.job import TrainingRun
from cpsbs_jax.tasks.train.log import Entry
from cpsbs_jax.tasks.train.options import TrainOptions

EXAMPLE = "cpsbs train --input=examples/demo.en --references=examples/demo.fr --output=tuned"
COMMON = "input", "references", "model", "output", "loss", "metric", "steps", "learning_rate"
FLAGS = InputFlags, ReferenceFlags, ModelFlags, TrainOptions
# What the progress line shows of a step that samples.
_SHOWN = {"reward": ".3g", "kl": ".2g", "entropy": ".3g", "cut": ".0%", "no_signal": ".0%"}


def run(
    files: InputFlags, gold: ReferenceFlags, loading: ModelFlags, options: TrainOptions
) -> None:
    files.required()
    schedule, table = options.schedule, options.table
    if not schedule.output:
        raise ValueError("train needs --output")
    TrainFolder(schedule.output)  # refuses one that holds something else, before any download
    _check_trainable(loading)
    examples, held_out = files.examples(table, loading.chat, gold.references) or [], None
    # As flags, these two name files.
    eval_input = cast(str | None, schedule.eval_input)
    eval_references = cast(list[str], schedule.eval_references or [])
    if eval_input is not None:
        others = dataclasses.replace(files, input=eval_input)
        others.required()
        held_out = others.examples(table, loading.chat, eval_references)
    names = {"input": files.input, "references": gold.references}
    names |= {"eval_input": eval_input, "eval_references": eval_references}
    with (
        TrainingRun(loading.load(), examples, held_out, options, _warn, names) as job,
        terminal.progress(schedule.steps, job.state.step, "step") as bar,
    ):
        for entry in job.run():
            if "held_out" in entry:
                terminal.say(_held_out_line(entry, job.training.reward.name))
            else:
                bar.set_postfix_str(progress_line(entry), refresh=False)
                bar.update()
    terminal.say(f"wrote {schedule.output} after {job.state.step} steps")


def _warn(message: str) -> None:
    terminal.say(f"warning: {message}")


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


def progress_line(entry: Entry) -> str:
    shown = _SHOWN if "reward" in entry else {"loss": ".3g"}
    return ", ".join(f"{name}={entry.get(name):{form}}" for name, form in shown.items())


def _held_out_line(entry: Entry, metric: str) -> str:
    value, (low, high) = entry["held_out"], entry["interval"] or (None, None)
    within = "" if low is None or high is None else f" ({low:.2f} to {high:.2f})"
    figure = "is unknown" if value is None else f"{value:.2f}{within}"
    return f"step {entry['step']}: held-out expected {metric} {figure}"
