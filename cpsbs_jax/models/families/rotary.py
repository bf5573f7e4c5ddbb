"""A config's rotary settings and windows, for the families of Llama's layout."""

import dataclasses
import math

from cpsbs_jax.models.span import Span
from cpsbs_jax.models.stored import Config, Unsupported, refuse

FULL, SLIDING = "full_attention", "sliding_attention"


def rotary_span(config: Config) -> Span:
    """transformers 4 writes `rope_scaling` and `rope_theta`, and 5 has both in one entry."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(name) or {}
    refuse(rope, partial_rotary_factor=(1,))
    span = Span(theta=rope.get("rope_theta") or config.get("rope_theta", Span.theta))
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return span
    if kind == "linear":
        return dataclasses.replace(span, slowing=rope["factor"])
    if kind == "llama3":
        one_turn = 2 * math.pi / rope["original_max_position_embeddings"]
        ramp = rope["low_freq_factor"] * one_turn, rope["high_freq_factor"] * one_turn
        return dataclasses.replace(span, slowing=rope["factor"], ramp=ramp)
    raise Unsupported(f"the checkpoint sets {name} to the type {kind!r}, which is not implemented")


def spans_by_layer(kinds: list[str], full: Span, sliding: Span) -> tuple[Span, ...]:
    """`kinds` is a config's `layer_types`."""
    for kind in kinds:
        refuse({"layer_types": kind}, layer_types=(FULL, SLIDING))
    return tuple(sliding if kind == SLIDING else full for kind in kinds)
