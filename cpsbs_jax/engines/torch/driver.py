"""The host's loop: PyTorch gives logits, and `steps` chooses, jitted and vmapped over the runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from cpsbs_jax.engines.torch.prefixes import Prefixes
from cpsbs_jax.search import batch, steps
from cpsbs_jax.search.batch import Runs
from cpsbs_jax.search.chunks import take, update_live, zeros
from cpsbs_jax.search.steps import Prediction, Rules
from cpsbs_jax.types import Beams, PyTree

# Rows whose log-probabilities are worked out together.
_CHUNK = 8


def drive(rows: Prefixes, rules: Rules, keys: Array, given: PyTree, active: np.ndarray) -> Beams:
    """`decode` for keys [B, R], as NumPy arrays. `rows` holds the first inputs, up to B of them."""
    rules.check()
    # One shape for every step, so that nothing compiles twice.
    slots = keys.size * rules.strategy.k
    device = rows.logits.device if shares_memory(rows.logits.device) else "cpu"
    logits = torch.empty((slots, rows.logits.shape[1]), dtype=torch.float32, device=device)
    runs, table = _start(rules, keys, given, active, tuple(logits.shape))
    row = np.indices(runs.row.shape, np.int32)[0]  # each input starts in a row of its own
    while True:
        count = len(rows.logits)
        logits[:count] = rows.logits
        runs, table, live = _advance(rules, runs._replace(row=row), table, to_jax(logits), count)
        parent, token, live = jax.device_get((runs.row, runs.token, live))
        if not live.any():
            return jax.device_get(_finish(rules, runs))
        # Slots that hold the same prefix share a row, whichever runs they are in.
        vocabulary = logits.shape[1]
        prefixes = parent[live].astype(np.int64) * vocabulary + token[live]
        distinct, place = np.unique(prefixes, return_inverse=True)
        row = np.zeros_like(parent)
        row[live] = place
        rows.extend(*np.divmod(distinct, vocabulary))


def shares_memory(device: torch.device) -> bool:
    """Whether JAX works on this device too. It may be on the CPU while PyTorch is on a GPU."""
    on_first_gpu = device.type == "cuda" and not device.index
    return on_first_gpu and jax.default_backend() == "gpu"


def to_jax(tensor: Tensor) -> Array:
    """The tensor on JAX's device, with no copy where it is there already."""
    if shares_memory(tensor.device):
        return jax.dlpack.from_dlpack(tensor.contiguous())
    return jax.device_put(tensor.cpu().numpy())


@functools.partial(jax.jit, static_argnums=4)
def _start(
    rules: Rules, keys: Array, given: PyTree, active: Array, shape: tuple[int, int]
) -> tuple[Runs, Prediction]:
    one = jax.eval_shape(steps.predict, rules, jax.ShapeDtypeStruct(shape[1:], jnp.float32))
    return batch.init(rules, keys, given, active, one, rules.max_steps), zeros(one, shape[0])


@functools.partial(jax.jit, donate_argnums=2)
def _advance(
    rules: Rules, runs: Runs, table: Prediction, logits: Array, count: Array
) -> tuple[Runs, Prediction, Array]:
    filled = jnp.arange(len(logits)) < count
    table = update_live(lambda row, _: steps.predict(rules, logits[row]), table, filled, _CHUNK)
    runs = batch.advance(rules, runs, lambda _, rows: take(table, rows))
    return runs, table, runs.run.live


_finish = jax.jit(batch.finish)
