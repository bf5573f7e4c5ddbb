"""Where a checkpoint stores each of our parameters, and the refusal of what we do not implement."""

from collections.abc import Container
from typing import Any, NamedTuple

Config = dict[str, Any]  # as read from JSON


class Unsupported(ValueError):
    """The Flax back end does not implement this checkpoint, which another one may."""


class Stored(NamedTuple):
    """The tensors that, joined along their output axis, make one of our parameters."""

    names: tuple[str, ...]
    transposed: bool = False


# Our parameter's path, with "/" between its parts -> its tensors.
Sources = dict[str, Stored]


def refuse(config: Config, **implemented: tuple) -> None:
    for name, values in implemented.items():
        if config.get(name) is not None and config[name] not in values:
            raise Unsupported(
                f"the checkpoint sets {name} = {config[name]!r}, which is not implemented"
            )


def first_of(stored: Container[str], *names: str) -> Stored:
    return Stored((next((name for name in names if name in stored), names[0]),))


def head_sources(stored: Container[str], tied: bool) -> Sources:
    has_head = not tied or "lm_head.weight" in stored
    return {"head": Stored(("lm_head.weight",))} if has_head else {}


def layer_sources(ours: str, theirs: str, bias: bool = False, **parts: str) -> Sources:
    """Linear maps and norms by our names; theirs are apart by spaces where we join several."""
    sources = {}
    for part, names in parts.items():
        leaves = {"scale" if part.endswith("norm") else "kernel": "weight"}
        for leaf, suffix in (leaves | ({"bias": "bias"} if bias else {})).items():
            stored = tuple(f"{theirs}{name}.{suffix}" for name in names.split())
            sources[f"{ours}/{part}/{leaf}"] = Stored(stored)
    return sources
