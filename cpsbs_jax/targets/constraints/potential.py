"""A user's potential, checked before a run."""

import jax
import jax.numpy as jnp

from cpsbs_jax.common.plugins import import_function
from cpsbs_jax.targets.target import Potential


def checked(potential: str | Potential, max_new_tokens: int) -> Potential:
    """The function, once it is known to trace and to give one number."""
    function = import_function(potential) if isinstance(potential, str) else potential
    arguments = jnp.zeros(max_new_tokens, jnp.int32), jnp.int32(1), jnp.bool_(False)
    try:
        shape = jax.eval_shape(lambda *given: jnp.asarray(function(*given)), *arguments).shape
    except Exception as error:  # it is the user's code
        reason = str(error).partition("\n")[0]
        raise ValueError(f"potential(tokens, length, finished) must run in JAX: {reason}") from None
    if shape:
        raise ValueError(f"a potential must give one number, log φ; got the shape {list(shape)}")
    return function
