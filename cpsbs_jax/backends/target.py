"""The `Target` that options ask for, in one model's tokens."""

from collections.abc import Sequence

import numpy as np

from cpsbs_jax.backends.model import Model
from cpsbs_jax.options import Options, ScoreOptions
from cpsbs_jax.targets.constraints import patterns, potential, schema, tokens
from cpsbs_jax.targets.constraints.constraint import Constraint
from cpsbs_jax.targets.stop import stop_automaton
from cpsbs_jax.targets.target import Target


def plain_target(options: ScoreOptions) -> Target:
    """The temperature and the truncations."""

    def number(value: float | None) -> np.float32 | None:
        return None if value is None else np.float32(value)

    names = "temperature", "top_p", "min_p", "epsilon"
    numbers: dict = {name: number(getattr(options, name)) for name in names}
    return Target(top_k=options.top_k, **numbers)


def decoding_target(model: Model, options: Options) -> Target:
    """Those, the stop strings, and any constraint."""
    stops, stop_ids = options.stops, _stop_ids(model, options.stops)
    stop = None
    if stops:
        stop = stop_automaton(stops, model.token_bytes, stop_ids, model.first_space_counts)
    steps = options.max_new_tokens
    return plain_target(options).replace(
        stop=stop,
        constraint=_constraint(model, options, stop_ids),
        potential=options.potential and potential.checked(options.potential, steps),
    )


def _stop_ids(model: Model, stops: Sequence[str]) -> list[int]:
    """The control tokens among the stops."""
    controls, size = model.tokenizer.pieces.controls, model.vocabulary
    found = {stop: controls[stop] for stop in stops if controls.get(stop, size) < size}
    for stop in stops:
        if stop not in found and not set(stop.encode()) <= set(b"".join(model.token_bytes)):
            raise ValueError(f"this model cannot write the stop string {stop!r}")
    return list(found.values())


def _constraint(model: Model, options: Options, stop_ids: list[int]) -> Constraint | None:
    if options.json_schema is not None:
        automaton = schema.automaton(options.json_schema)
    elif options.choices is not None:
        automaton = patterns.of_choices(options.choices)
    elif options.regex is not None:
        automaton = patterns.of_regex(options.regex)
    else:
        return None
    pieces = model.token_bytes
    first = pieces if model.first_space_counts else [p.removeprefix(b" ") for p in pieces]
    vocabulary = tokens.Vocabulary(pieces, first, [*model.eos_ids, *stop_ids])
    return tokens.constraint(automaton, options.stops, vocabulary, options.max_new_tokens)
