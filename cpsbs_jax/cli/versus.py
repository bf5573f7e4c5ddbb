"""Whether a change of model, prompt or setting made it worse, from outputs scored under both."""

import dataclasses
import re
import shlex

from cpsbs_jax.cli import flags
from cpsbs_jax.cli.common import EngineFlags, InputFlags, ModelFlags, ReferenceFlags
from cpsbs_jax.cli.display import show_comparisons
from cpsbs_jax.cli.watching import watch
from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.engines import loading
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records import paths
from cpsbs_jax.records.by_input import comparisons_in
from cpsbs_jax.tasks.estimate.recorder import EstimateRecorder
from cpsbs_jax.tasks.verdicts import exit_status
from cpsbs_jax.tasks.versus.contender import Entry
from cpsbs_jax.tasks.versus.job import Versus
from cpsbs_jax.tasks.versus.options import VersusOptions, overridden, refuse_fixed


@dataclasses.dataclass(frozen=True, kw_only=True)
class VariantFlags(Checked):
    title = "The second system"
    variant: str | None = option(
        None,
        str,
        "The flags that differ for b, as in '--model=other --top_p=0.9'. "
        "--name= puts one back to its default.",
    )


EXAMPLE = (
    "cpsbs versus --model=google/flan-t5-small --variant='--dtype=bfloat16' \\\n"
    "    --input=examples/questions.csv --input_field=question --references_field=answers"
)
COMMON = "model", "variant", "input", "references", "metric", "budget", "margin", "output"
FLAGS = InputFlags, ReferenceFlags, EngineFlags, VariantFlags, VersusOptions

_OF_ENGINE = {*ModelFlags.options(), "server", "served_model"}
_OF_READING = {"prefix", "chat", "control_tokens", "chat_args", "date"}  # these need no new weights
_OF_ONE_MODEL = "revision", "served_model"


def run(
    files: InputFlags,
    gold: ReferenceFlags,
    engine: EngineFlags,
    second: VariantFlags,
    options: VersusOptions,
) -> int:
    if second.variant is None:
        raise ValueError(
            "--variant is required: the flags that differ for b, as in '--model=other'"
        )
    if engine.coordinator:
        raise ValueError("versus runs in one process, so it takes no --coordinator")
    changes = _changes(second.variant)
    refuse_fixed(changes.keys() - _OF_ENGINE - options.options().keys())
    other_engine = _varied(engine, {n: changes[n] for n in changes.keys() & _OF_ENGINE})
    other_options = options.varied({n: changes[n] for n in changes.keys() - _OF_ENGINE})

    examples = other_examples = inputs = None
    if other_options.has_task:
        files.refuse_beside_a_task(gold.references)
    else:
        # The file is read once, as it may be standard input.
        files.required()
        inputs, read = files, files.read(options.table, gold.references)
        examples = examples_of(*read, options.table, engine.chat) or []
        other_examples = examples_of(*read, other_options.table, other_engine.chat) or []
        # This refuses a mistake before the models load.
        EstimateRecorder(options.settled(budget=None), examples, None)
    model = engine.model_for(inputs)
    other_model = _second_model(model, engine, other_engine, inputs)

    job = Versus(Entry(model, examples, options), Entry(other_model, other_examples, other_options))
    outcome = watch(job, data=files.input, references=gold.references)
    comparisons = comparisons_in((), outcome.notes)
    if options.output.output not in paths.STANDARD_OUTPUT:
        show_comparisons(comparisons)
    return exit_status(comparisons)


def _changes(variant: str) -> dict[str, object]:
    """Each flag's value for b; None for one that goes back to its default."""
    try:
        words = shlex.split(variant)
        resets = [word for word in words if re.fullmatch(r"--\w+=", word)]
        known = {name for group in FLAGS for name in group.options()}
        emptied = [name for name in (word[2:-1] for word in resets) if name in known]
        others = [word for word in words if word not in resets or word[2:-1] not in known]
        return dict.fromkeys(emptied) | flags.given_by(FLAGS, others)
    except ValueError as error:
        raise ValueError(f"in --variant: {error}") from None


def _varied(engine: EngineFlags, changes: dict[str, object]) -> EngineFlags:
    given = {name: getattr(engine, name) for name in engine.given}
    varied = EngineFlags.of(overridden(given, changes))
    if varied.model == engine.model:
        return varied
    return EngineFlags.of(overridden(given, dict.fromkeys(_OF_ONE_MODEL) | changes))


def _second_model(
    model: Model, first: EngineFlags, second: EngineFlags, files: InputFlags | None
) -> Model:
    """It shares the first one's weights, if they differ only in how they read their inputs."""
    changed = {name for name, value in second.values().items() if value != getattr(first, name)}
    if not changed:
        return model
    if changed <= _OF_READING and not second.server:
        how = {name: getattr(second, name) for name in _OF_READING}
        other = loading.reading_otherwise(model, **how)
    else:
        other = second.model_for(files)
    if second.date or first.date:
        return other
    same_day = dataclasses.replace(other.input_format, date=model.input_format.date)
    return dataclasses.replace(other, input_format=same_day)
