"""The names of the methods, and which options go with each."""

from collections.abc import Sequence

from cpsbs_jax import strategies
from cpsbs_jax.pipeline.options import Options
from cpsbs_jax.text.metrics import import_function
from cpsbs_jax.types import Strategy

METHODS: dict[str, type[Strategy]] = {
    "cpsbs": strategies.CPSBS,
    "calibrated": strategies.Calibrated,
    "pivotal": strategies.Pivotal,
    "sbs": strategies.StochasticBeam,
    "sum_and_sample": strategies.SumAndSample,
    "ancestral": strategies.Ancestral,
    "arithmetic": strategies.Arithmetic,
    "beam": strategies.BeamSearch,
    "greedy": strategies.BeamSearch,
    "diverse_beam": strategies.DiverseBeam,
}

OWN_OPTIONS = {
    "cpsbs": ("weight_temperature", "keep_mass"),
    "pivotal": ("stratify",),
    "diverse_beam": ("groups", "diversity_penalty"),
    "beam": (
        "length_penalty",
        "wu_length_penalty",
        "coverage_penalty",
        "length_model",
        "future_cost",
        "sibling_penalty",
        "prune_threshold",
        "prune_mass",
    ),
}


def build_strategies(methods: Sequence[str], options: Options) -> dict[str, Strategy]:
    """A strategy for each method. An option that none of them takes is refused, not ignored."""
    for method in methods:
        if method not in METHODS:
            raise ValueError(f"there is no method {method!r}; choose from {', '.join(METHODS)}")
    for owner in OWN_OPTIONS.keys() - set(methods):
        for name in _given(owner, options):
            voids = owner == "beam" and any(METHODS[method].weighted for method in methods)
            reason = ": it would void a sampler's weights" if voids else ""
            raise ValueError(
                f"{name} goes with the method {owner}, not {', '.join(methods)}{reason}"
            )
    return {method: _build(method, options) for method in methods}


def _given(method: str, options: Options) -> dict:
    values = {name: getattr(options, name) for name in OWN_OPTIONS.get(method, ())}
    return {name: value for name, value in values.items() if value is not None}


def _build(method: str, options: Options) -> Strategy:
    given = _given(method, options)
    if method == "beam" and given:
        given.pop("length_model", None)  # it depends on the input, so it comes with each request
        if isinstance(options.future_cost, str):
            given["future_cost"] = import_function(options.future_cost)
        return strategies.ScoredBeam(options.k, **given)
    if options.groups and options.k % options.groups:
        raise ValueError(f"k = {options.k} does not divide into {options.groups} groups")
    return METHODS[method](1 if method == "greedy" else options.k, **given)
