"""One optax update, for any loss."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from cpsbs_jax.types import PyTree

Loss = Callable[[PyTree, PyTree], Array]


@functools.partial(jax.jit, static_argnames=("loss", "optimizer", "one_at_a_time"))
def train_step(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    params: PyTree,
    state: optax.OptState,
    batch: PyTree,
    one_at_a_time: bool = False,
) -> tuple[PyTree, optax.OptState, Array]:
    """The new parameters and optimizer state, and the loss: NaN if the update is not finite.

    `one_at_a_time` gives the same update in the memory of one example.
    """
    differentiate = jax.value_and_grad(loss)
    if one_at_a_time:
        size = len(jax.tree.leaves(batch)[0])

        def add(total: PyTree, example: PyTree) -> tuple[PyTree, None]:
            part = differentiate(params, jax.tree.map(lambda leaf: leaf[None], example))
            return jax.tree.map(lambda old, new: old + new / size, total, part), None

        nothing = jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
        (value, gradient), _ = lax.scan(add, nothing, batch)
    else:
        value, gradient = differentiate(params, batch)
    updates, state = optimizer.update(gradient, state, params)
    params = optax.apply_updates(params, updates)
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]).all()
    return params, state, jnp.where(finite, value, jnp.nan)
