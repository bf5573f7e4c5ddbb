"""Makes a Decoder of a user's model, and checks one that was written by hand."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cpsbs_jax.search.scoring import stepped_logits
from cpsbs_jax.types import Decoder, HasForward, PyTree

if TYPE_CHECKING:
    from flax import linen, nnx

# (params, inputs, tokens [T]) -> logits [T, V], where row t is for token t and reads tokens[:t]
Forward = Callable[[PyTree, PyTree, Array], Array]


@dataclasses.dataclass(frozen=True)
class FunctionDecoder:
    """A decoder of `next_logits(params, inputs, tokens[T], length) -> logits[V]`.

    The prefix is tokens[:length], followed by zeros. Nothing is cached, so each step reads it all.
    """

    next_logits: Callable[[PyTree, PyTree, Array, Array], Array]
    eos_ids: tuple[int, ...]

    def prefill(
        self, params: PyTree, inputs: PyTree, max_steps: int
    ) -> tuple[PyTree, Array, Array]:
        tokens = jnp.zeros(max_steps, jnp.int32)
        return inputs, tokens, self.next_logits(params, inputs, tokens, jnp.int32(0))

    def step(
        self, params: PyTree, shared: PyTree, cache: Array, token: Array, t: Array
    ) -> tuple[Array, Array]:
        tokens = cache.at[t].set(token)
        return tokens, self.next_logits(params, shared, tokens, t + 1)


@dataclasses.dataclass(frozen=True, eq=False)
class _Fixed:
    """What a module is called with besides its parameters. `jit` tells these apart by identity."""

    keywords: dict[str, object]
    state: PyTree = None


@dataclasses.dataclass(frozen=True)
class _Causal:
    """A causal module's logits for the start token and a prefix, read at the prefix's end."""

    module: Any  # a Linen module, or an NNX graph definition
    start_id: int
    fixed: _Fixed | None

    def apply(self, params: PyTree, inputs: PyTree, tokens: Array) -> Array:
        if "params" in params:  # other collections, such as batch statistics, are not to be trained
            params = {n: v if n == "params" else lax.stop_gradient(v) for n, v in params.items()}
        return self.module.apply(
            params, inputs, tokens, **(self.fixed.keywords if self.fixed else {})
        )

    def every_step(self, params: PyTree, inputs: PyTree, tokens: Array) -> Array:
        """The logits [T, V] before each of tokens [T]."""
        shifted = jnp.roll(tokens, 1).at[0].set(self.start_id)
        return self.apply(params, *jax.tree.map(lambda leaf: leaf[None], (inputs, shifted)))[0]

    def __call__(self, params: PyTree, inputs: PyTree, tokens: Array, length: Array) -> Array:
        return self.every_step(params, inputs, tokens)[length]


class _CausalNnx(_Causal):
    def apply(self, params: PyTree, inputs: PyTree, tokens: Array) -> Array:
        from flax import nnx

        assert self.fixed is not None
        module = nnx.merge(self.module, self.fixed.state, params, copy=True)
        return module(inputs, tokens, **self.fixed.keywords)


class _ModuleDecoder(FunctionDecoder):
    """A causal module gives all steps' logits in one pass, which scoring and training then use."""

    next_logits: _Causal

    def forward(self, params: PyTree, inputs: PyTree, tokens: Array) -> Array:
        every_step = jax.vmap(self.next_logits.every_step, (None, None, 0))
        return every_step(params, inputs, tokens.astype(jnp.int32))


def from_linen(
    module: "linen.Module", start_id: int, eos_ids: tuple[int, ...], **keywords: object
) -> Decoder:
    """A decoder of a causal `module(inputs[B, ...], tokens[B, T]) -> logits[B, T, V]`.

    Args:
        module: Its parameters are the variables that `module.init` returns.
        start_id: The token with which `tokens` begins.
        eos_ids: The tokens that end a sequence.
        **keywords: For every call of the module. They must turn dropout off.

    Example:
        >>> decoder = from_linen(MyModel(), start_id=0, eos_ids=(1,), train=False)
    """
    fixed = _Fixed(keywords) if keywords else None
    return _ModuleDecoder(_Causal(module, start_id, fixed), tuple(eos_ids))


def from_nnx(
    module: "nnx.Module", start_id: int, eos_ids: tuple[int, ...], **keywords: object
) -> tuple[Decoder, PyTree]:
    """`from_linen` for an NNX module. It also returns the module's `nnx.Param` variables.

    The decoder has a copy of the module in evaluation mode, so dropout is off, and the module
    itself is left as it was. After training, `nnx.update(module, params)` puts them back.

    Example:
        >>> decoder, params = from_nnx(MyModel(nnx.Rngs(0)), start_id=0, eos_ids=(1,))
    """
    # Imported only now: with some pairs of flax and jax that installers accept, this import fails.
    from flax import nnx

    copy = nnx.clone(module)
    copy.eval()
    definition, *states = nnx.split(copy, nnx.Param, ...)
    params, others = states
    causal = _CausalNnx(definition, start_id, _Fixed(keywords, others))
    return _ModuleDecoder(causal, tuple(eos_ids)), params


def check_decoder(
    decoder: Decoder,
    params: PyTree,
    inputs: PyTree,
    tokens: Array,
    forward: Forward | None = None,
    tolerance: float = 1e-3,
) -> None:
    """Raises ValueError if stepping through tokens [T] of one input disagrees with a full pass.

    The full pass is `forward`, or else the decoder's. An adapted module has no cache; it is
    checked for looking ahead instead, by showing it all the tokens at every step.
    """
    tokens = jnp.asarray(tokens)
    if forward is not None:
        full = forward(params, inputs, tokens)
    elif isinstance(decoder, HasForward):
        full = decoder.forward(params, inputs, tokens[None])[0]
    elif isinstance(decoder, FunctionDecoder):
        steps = jnp.arange(tokens.size)
        full = jax.vmap(lambda t: decoder.next_logits(params, inputs, tokens, t))(steps)
    else:
        raise ValueError("the decoder has no forward method, so pass a full pass as `forward`")
    stepped = stepped_logits(decoder, params, inputs, tokens[None])[0]
    if stepped.shape != full.shape:
        raise ValueError(f"the steps give logits {stepped.shape}, and the full pass {full.shape}")
    ours, theirs = (np.asarray(jax.nn.log_softmax(x.astype(jnp.float32))) for x in (stepped, full))
    wrong = np.argwhere(~np.isclose(ours, theirs, rtol=0, atol=tolerance))
    if len(wrong):
        t, token = wrong[0]
        raise ValueError(
            f"at step {t}, token {token} has the log-probability {ours[t, token]:.5f} by steps "
            f"and {theirs[t, token]:.5f} in a full pass"
        )
