"""The `Target` that a distribution's options ask for, in one model's tokens."""

import json
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from cpsbs_jax.common.checked import listed
from cpsbs_jax.common.plugins import import_function
from cpsbs_jax.data.example import Form
from cpsbs_jax.engines.model import Encoded, Model
from cpsbs_jax.engines.options import Distribution
from cpsbs_jax.targets import processors
from cpsbs_jax.targets.constraints import patterns, schema, tokens
from cpsbs_jax.targets.constraints.constraint import Constraint
from cpsbs_jax.targets.processors import Processor
from cpsbs_jax.targets.stop import StopReader, stop_automaton
from cpsbs_jax.targets.target import Potential, Target
from cpsbs_jax.text.thoughts import Thought


def plain_target(distribution: Distribution, eos_ids: Sequence[int], vocabulary: int) -> Target:
    """The processors, the temperature and the truncations."""

    def number(value: float | None) -> np.float32 | None:
        return None if value is None else np.float32(value)

    names = "temperature", "top_p", "min_p", "epsilon"
    numbers: dict = {name: number(getattr(distribution, name)) for name in names}
    steps: list[Processor] = []
    if distribution.repetition_penalty not in (None, 1):
        steps.append(processors.RepetitionPenalty(distribution.repetition_penalty or 1))
    if distribution.no_repeat_ngram_size:
        steps.append(processors.NoRepeatNgram(distribution.no_repeat_ngram_size))
    if distribution.min_new_tokens:
        steps.append(processors.MinLength(distribution.min_new_tokens, tuple(eos_ids)))
    for each in listed(distribution.processors or ()):
        steps.append(_checked_processor(each, vocabulary, distribution.max_new_tokens))
    return Target(top_k=distribution.top_k, processors=steps, **numbers)


def _checked_processor(given: str | Processor, vocabulary: int, limit: int) -> Processor:
    """A user's processor, once it is known to trace and to give logits."""
    function = import_function(given) if isinstance(given, str) else given
    arguments = np.zeros(vocabulary, np.float32), np.zeros(limit, np.int32), np.int32(0)
    processed = Target(processors=[function]).processed
    _traced_shape("processor(logits, tokens, length)", processed, arguments)
    return function


def _checked_potential(given: str | Potential, limit: int) -> Potential:
    """A user's potential, once it is known to trace and to give one number."""
    function = import_function(given) if isinstance(given, str) else given
    arguments = np.zeros(limit, np.int32), np.int32(1), np.bool_(False)
    if shape := _traced_shape("potential(tokens, length, finished)", function, arguments):
        raise ValueError(f"a potential must give one number, log φ; got the shape {list(shape)}")
    return function


def _traced_shape(call: str, function: Callable, arguments: tuple) -> tuple[int, ...]:
    try:
        return jax.eval_shape(lambda *given: jnp.asarray(function(*given)), *arguments).shape
    except Exception as error:  # it is the user's code
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{call} must run in JAX: {reason}") from None


def contexts(model: Model, sources: Sequence[Encoded], size: int) -> np.ndarray:
    """What comes before each output [n, size], for the processors that read it."""
    before = [model.before_output(source) for source in sources]
    table = np.full((len(before), size), -1, np.int32)
    for row, ids in zip(table, before, strict=True):
        row[len(row) - len(ids) :] = ids
    return table


def context_size(model: Model, longest: Encoded) -> int:
    """Room for the context of any source up to this one: a power of two, so that few compile."""
    return max(16, 1 << len(model.before_output(longest) if longest else ()).bit_length())


def free_target(model: Model, distribution: Distribution) -> Target:
    """Those, and any potential."""
    steps = distribution.max_new_tokens
    return plain_target(distribution, model.eos_ids, model.vocabulary).replace(
        cut_counts=distribution.cut != "wrong",
        potential=distribution.potential and _checked_potential(distribution.potential, steps),
    )


def stop_table(model: Model, stops: Sequence[str], thought: Thought) -> np.ndarray | None:
    """For `Target.stop`."""
    if not stops:
        return None
    stop_ids = _stop_ids(model, stops)
    return stop_automaton(stops, model.token_bytes, stop_ids, model.first_space_counts, thought)


def _stop_ids(model: Model, stops: Sequence[str]) -> list[int]:
    """The control tokens among the stops."""
    controls, size = model.tokenizer.pieces.controls, model.vocabulary
    ids = {stop: controls[stop] for stop in stops if controls.get(stop, size) < size}
    for stop in stops:
        if stop not in ids and not set(stop.encode()) <= set(b"".join(model.token_bytes)):
            raise ValueError(f"this model cannot write the stop string {stop!r}")
    return list(ids.values())


def check_form(form: Form) -> None:
    """Refuses what can be seen to be wrong without the time that an automaton takes."""
    if form.kind == "regex":
        patterns.checked_regex(str(form.value))
        return
    try:
        schema.checked_schema(json.loads(str(form.value)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"its schema is not JSON: {error}") from None


def constraint_of(
    form: Form, thought: Thought, model: Model, distribution: Distribution
) -> Constraint:
    if form.kind == "json_schema":
        automaton = schema.automaton(json.loads(str(form.value)))
    elif form.kind == "choices":
        automaton = patterns.of_choices(form.value, model.is_base)
    else:
        automaton = patterns.of_regex(cast(str, form.value))
    stop_ids = _stop_ids(model, distribution.stops)
    pieces = model.token_bytes
    first = pieces if model.first_space_counts else [p.removeprefix(b" ") for p in pieces]
    vocabulary = tokens.Vocabulary(pieces, first, model.eos_ids, stop_ids)
    limit, cut_counts = distribution.max_new_tokens, distribution.cut != "wrong"
    stops = StopReader(distribution.stops, thought)
    return tokens.constraint(automaton, stops, vocabulary, limit, cut_counts)
