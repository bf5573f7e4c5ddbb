"""Fine-tunes a model for the search that it will meet, into a folder that --model loads."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cpsbs_jax import plugins, storage
from cpsbs_jax.backends.model import Model
from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cli import corrections, terminal
from cpsbs_jax.cli.common import InputFlags, ModelFlags
from cpsbs_jax.cli.run import model_notes, model_settings
from cpsbs_jax.cli.train_folder import TrainFolder
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.stored import Unsupported
from cpsbs_jax.options import EstimateOptions
from cpsbs_jax.records.notices import WARNINGS
from cpsbs_jax.tasks.corpus import corpus_means
from cpsbs_jax.tasks.data import Data
from cpsbs_jax.tasks.estimate import Estimating
from cpsbs_jax.tasks.estimate_plan import DEFAULT_METHOD, Plan
from cpsbs_jax.tasks.train import State, Training
from cpsbs_jax.tasks.train_options import TrainOptions
from cpsbs_jax.text.scripts import is_decomposed


@dataclasses.dataclass(frozen=True)
class RunFlags(Checked):
    references: Sequence[str] = option(
        (), list, "Reference files. Rewards use all, losses the first."
    )
    targets: str | None = option(None, str, "Another name for one reference file.")
    output: str | None = option(None, str, "A new folder for the model and its checkpoints.")
    resume: bool = option(False, bool, "Go on from that folder's checkpoint, up to --steps.")
    steps: int = option(100, int, "Updates in all.", 1)
    checkpoint_every: int = option(50, int, "Steps between checkpoints.", 1)
    eval_input: str | None = option(None, str, "Held-out sources, scored at each checkpoint.")
    eval_references: Sequence[str] = option((), list, "Their reference files.")


FLAGS = InputFlags, RunFlags, ModelFlags, TrainOptions


def run(files: InputFlags, own: RunFlags, loading: ModelFlags, options: TrainOptions) -> None:
    if not own.output or sum(map(bool, (own.references, own.targets, files.references_field))) != 1:
        raise ValueError(
            "train needs --output, and one of --references, --targets and --references_field"
        )
    if bool(own.eval_input) != bool(own.eval_references) and not files.references_field:
        raise ValueError("--eval_input and --eval_references go together")
    if loading.dtype != "float32":
        raise ValueError("training needs --dtype=float32: bfloat16 would round the updates away")
    if loading.backend == "transformers":
        raise ValueError("training needs the flax back end, and --backend is transformers")
    folder = TrainFolder(own.output, own.resume)
    with storage.alone_with(folder.path):
        _train(folder, files, own, loading, options)


def _train(
    folder: TrainFolder,
    files: InputFlags,
    own: RunFlags,
    loading: ModelFlags,
    options: TrainOptions,
) -> None:
    data = files.read([own.targets] if own.targets else own.references, loading.chat)
    sources, references, held_out = data.sources, data.references or [], None
    if own.eval_input:
        held_out = dataclasses.replace(files, input=own.eval_input).read(
            own.eval_references, data.chat
        )
    try:
        Checkpoint.find(loading.model, loading.revision, weights=False).check_supported()
    except Unsupported as error:
        raise ValueError(f"training needs the flax back end, and there {error}") from None
    model = loading.load(chat=data.chat, date=loading.date or folder.notes.get("date"))
    job = Training(model, sources, references, options)
    if len(job.lines) < len(sources):
        terminal.say(f"note: {len(sources) - len(job.lines)} pairs with a blank side are left out")
    if any(map(is_decomposed, [*references, *((held_out and held_out.references) or ())])):
        job.warnings.append(WARNINGS["decomposed_reference"])
    settings = dataclasses.asdict(options) | model_settings(model, loading)
    settings |= {
        "input_sha256": storage.digest(sources),
        "references_sha256": storage.digest(references),
    }
    settings["metric_sha256"] = plugins.source_digest([options.metric, options.method])
    corrected = corrections.of_model(model) + corrections.of_decoding(model, ())
    corrected += corrections.of_pairs(model, data.targets(), job.pairs, end=True)
    start = job.start(folder.like_stored(model.params))
    state, log = folder.begin(settings, model_notes(model), corrected, start)
    del start
    for message in filter(None, [*job.warnings, folder.notes.get("corrected")]):
        terminal.warn_at_start(message)
    if state.step > own.steps:
        raise ValueError(f"{own.output} is already at step {state.step}, past --steps")

    def keep(state: State) -> None:
        if held_out and not any("held_out" in e and e["step"] == state.step for e in log):
            log.append(
                {"step": state.step}
                | _evaluate(job.model_at(state), held_out, options, job.decoding_gb)
            )
            terminal.say(_describe(log[-1], options))
        if state.step:
            folder.save(state, job.model_at(state), log)

    with terminal.progress(own.steps, state.step, "step") as bar:
        while True:
            # A state is kept only once a step from it has worked: finite weights can overflow.
            following, figures = _advance(job, state, folder)
            if state.step % own.checkpoint_every == 0 or state.step == own.steps:
                keep(state)
            if state.step == own.steps:
                break
            state = following
            log.append({"step": state.step} | figures)
            bar.set_postfix(figures, refresh=False)
            bar.update()
    if cut := sum(entry.get("unfinished", 0) for entry in log):
        terminal.say(f"warning: {cut} sequences were cut at the limit of max_new_tokens")
    terminal.say(f"wrote {own.output} after {state.step} steps")


def _advance(job: Training, state: State, folder: TrainFolder) -> tuple[State, dict[str, float]]:
    try:
        return job.advance(state)
    except FloatingPointError as error:
        saved = folder.saved_steps
        left = f"{folder.path} holds step {saved[-1]}" if saved else "no checkpoint was made yet"
        raise FloatingPointError(f"stopped at step {state.step + 1}, as {error}; {left}") from None


def _evaluate(model: Model, data: Data, options: TrainOptions, memory_gb: float) -> dict[str, Any]:
    shared = "k", "temperature", "max_new_tokens", "seed", "tokenize"
    given = {name: getattr(options, name) for name in shared} | {"memory_gb": memory_gb}
    settings = EstimateOptions.of(given | {"repeats": 2})
    plan = Plan([DEFAULT_METHOD], ["ht"], [options.metric], True, settings)
    job = Estimating(model, data.sources, data.references, plan, settings)
    means = corpus_means(record for records in job() for record in records)
    if not means:
        raise ValueError("every line of --eval_input is blank")
    return {"held_out": means[0].estimate, "interval": means[0].interval}


def _describe(entry: dict[str, Any], options: TrainOptions) -> str:
    interval = " ({:.2f} to {:.2f})".format(*entry["interval"]) if entry["interval"] else ""
    value = f"{entry['held_out']:.2f}{interval}"
    return f"step {entry['step']}: held-out expected {options.metric} {value}"
