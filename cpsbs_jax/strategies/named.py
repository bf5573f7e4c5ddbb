"""The methods' names, and strategies built from a name and options."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, cast

from cpsbs_jax import strategies
from cpsbs_jax.common.checked import Option
from cpsbs_jax.common.plugins import import_function
from cpsbs_jax.strategies.options import DEFAULT_METHOD, SERVER_METHOD, Method, MethodOptions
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

ONE_METHOD = Option(DEFAULT_METHOD, str, f"One of {', '.join(METHODS)}, or module:Class.")

# The method that takes each option. A length model is no field, as it comes with each request.
_OWNERS = {"length_model": "beam"} | {
    field.name: method
    for method, kind in (METHODS | {"beam": strategies.ScoredBeam}).items()
    for field in dataclasses.fields(kind)
    if field.name in MethodOptions.options() and field.name != "k"
}


def chosen_method(options: MethodOptions, default: str = DEFAULT_METHOD) -> Method:
    """The one that was given, or that an option of the paper's method implies, or the default."""
    if "method" in options.given:
        return cast(Method, options.method)
    owners = (method for name, method in _OWNERS.items() if getattr(options, name) is not None)
    return "cpsbs" if "cpsbs" in owners else default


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
        settings = {option: value for option, value in given.items() if _OWNERS[option] == method}
        built[name] = _build(method, options.k, settings)
        if isinstance(method, Strategy) and "k" in options.given and options.k != method.k:
            raise ValueError(f"k is {options.k}, but this {name} has k = {method.k}")
    _refuse_unused(given, methods, built)
    return built


def _build(method: Method, k: int, settings: dict[str, Any]) -> Strategy:
    if not isinstance(method, str) or ":" in method:
        return _users_strategy(method, k)
    if method == SERVER_METHOD:
        return strategies.Trunks(k)
    if method not in METHODS:
        raise ValueError(f"there is no method {method!r}; choose from {', '.join(METHODS)}")
    if method == "beam" and settings:
        settings.pop("length_model", None)
        if isinstance(settings.get("future_cost"), str):
            settings["future_cost"] = import_function(settings["future_cost"])
        return strategies.ScoredBeam(k, **settings)
    if k % settings.get("groups", 1):
        raise ValueError(f"k = {k} does not divide into {settings['groups']} groups")
    return METHODS[method](1 if method == "greedy" else k, **settings)


def _users_strategy(method: Method, k: int) -> Strategy:
    given: object = import_function(method) if isinstance(method, str) else method
    if isinstance(given, type) and issubclass(given, Strategy):
        return given(k)
    if isinstance(given, Strategy):
        return given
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
