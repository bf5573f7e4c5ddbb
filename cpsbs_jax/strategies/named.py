"""The methods' names, and strategies built from a name and options."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from cpsbs_jax import strategies
from cpsbs_jax.common.plugins import import_function
from cpsbs_jax.strategies.options import MethodOptions
from cpsbs_jax.types import Strategy

# A name, "module:Class", a subclass that is built with k, or a strategy with its own k.
Method = str | type[Strategy] | Strategy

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

DEFAULT_METHOD, SERVER_METHOD = "pivotal", "trunks"

# The method that takes each option. A length model is no field, as it comes with each request.
_OWNERS = {"length_model": "beam"} | {
    field.name: method
    for method, kind in (METHODS | {"beam": strategies.ScoredBeam}).items()
    for field in dataclasses.fields(kind)
    if field.name in MethodOptions.names() and field.name != "k"
}


def default_method(options: MethodOptions) -> str:
    """`pivotal`, unless an option of the paper's method is given."""
    owners = (method for name, method in _OWNERS.items() if getattr(options, name) is not None)
    return "cpsbs" if "cpsbs" in owners else DEFAULT_METHOD


def method_name(method: Method) -> str:
    """What records call a method."""
    if isinstance(method, str):
        return method
    return (method if isinstance(method, type) else type(method)).__name__


def build_strategy(method: Method, options: MethodOptions) -> Strategy:
    return build_strategies([method], options)[method_name(method)]


def build_strategies(methods: Sequence[Method], options: MethodOptions) -> dict[str, Strategy]:
    """A strategy for each method. An option that none of them takes is refused, not ignored."""
    given = {name: getattr(options, name) for name in _OWNERS if getattr(options, name) is not None}
    built: dict[str, Strategy] = {}
    for number, method in enumerate(methods):
        name = method_name(method)
        if name in built and not any(method is m or method == m == name for m in methods[:number]):
            raise ValueError(f"two of the methods have the same name, {name}")
        own = {option: value for option, value in given.items() if _OWNERS[option] == method}
        built[name] = _build(method, options.k, own)
        if isinstance(method, Strategy) and "k" in options.given and options.k != method.k:
            raise ValueError(f"k is {options.k}, but this {name} has k = {method.k}")
    _refuse_unused(given, methods, built)
    return built


def _build(method: Method, k: int, own: dict[str, Any]) -> Strategy:
    if not isinstance(method, str) or ":" in method:
        return _users_own(method, k)
    if method == SERVER_METHOD:
        return strategies.Trunks(k)
    if method not in METHODS:
        raise ValueError(f"there is no method {method!r}; choose from {', '.join(METHODS)}")
    if method == "beam" and own:
        own.pop("length_model", None)
        if isinstance(own.get("future_cost"), str):
            own["future_cost"] = import_function(own["future_cost"])
        return strategies.ScoredBeam(k, **own)
    if k % own.get("groups", 1):
        raise ValueError(f"k = {k} does not divide into {own['groups']} groups")
    return METHODS[method](1 if method == "greedy" else k, **own)


def _users_own(method: Method, k: int) -> Strategy:
    found: object = import_function(method) if isinstance(method, str) else method
    if isinstance(found, type) and issubclass(found, Strategy):
        return found(k)
    if isinstance(found, Strategy):
        return found
    raise ValueError(f"a method is a name or a Strategy, and {method_name(method)} is neither")


def _refuse_unused(
    given: Iterable[str], methods: Sequence[Method], built: dict[str, Strategy]
) -> None:
    named = {method for method in methods if isinstance(method, str)}
    for name in given:
        if (owner := _OWNERS[name]) not in named:
            voids = owner == "beam" and any(strategy.weighted for strategy in built.values())
            reason = ": it would void a sampler's weights" if voids else ""
            raise ValueError(f"{name} goes with the method {owner}, not {', '.join(built)}{reason}")
