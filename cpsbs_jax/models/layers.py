"""The Flax layers that all families share."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.models.attention import Memory
from cpsbs_jax.types import PyTree

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}

# (the layer's data, queries [n, heads, d], their keys and values)
# -> what was read [n, heads, d], what the layer keeps
Attend = Callable[[PyTree, Array, Memory], tuple[Array, PyTree]]
# (the layer's data, queries [n, heads, d]) -> what was read, where it looked
CrossAttend = Callable[[PyTree, Array], tuple[Array, PyTree]]


@dataclasses.dataclass(frozen=True)
class Shape:
    """The sizes and variants of a Transformer layer."""

    width: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    activation: str = "relu"
    gated: bool = False
    centred_norm: bool = False  # LayerNorm; otherwise RMSNorm
    norm_epsilon: float = 1e-6
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    cross_bias: bool = False
    post_norm: bool = False  # norms follow each sum, and the stack's own comes first
    output_norms: bool = False  # a sublayer's output has a norm, as well as its input
    head_norms: bool = False  # so has each head's query and key
    scale_from_one: bool = False  # a norm stores its scale less 1
    precision: str = "highest"
    # A fused matrix holds its parts in so many groups, so that a shard has some of each part.
    head_groups: int = 1
    hidden_groups: int = 1

    @property
    def qkv_sizes(self) -> list[int]:
        return [heads * self.head_size for heads in (self.heads, self.kv_heads, self.kv_heads)]

    def norm(self, name: str | None = None) -> nn.Module:
        if self.centred_norm:
            return nn.LayerNorm(self.norm_epsilon, use_fast_variance=False, name=name)
        kind = _RMSNormFromOne if self.scale_from_one else nn.RMSNorm
        return kind(self.norm_epsilon, name=name)


class _RMSNormFromOne(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = 1 + self.param("scale", nn.initializers.zeros, x.shape[-1:])
        return nn.RMSNorm(self.epsilon, use_scale=False)(x) * scale


def project(kernel: Array, x: Array, precision: str) -> Array:
    """x [n, in] times kernel [out, in], summed in float32 whatever the kernel's type."""
    # With the weights on the left, the CPU does not repack them: twice as fast on a few rows.
    with jax.named_scope("weight_products"):
        product = lax.dot_general(
            kernel,
            x.astype(kernel.dtype),
            (((1,), (1,)), ((), ())),
            precision=precision,
            preferred_element_type=jnp.float32,
        )
    return product.T


def unfuse(fused: Array, sizes: Sequence[int], groups: int) -> list[Array]:
    """The parts [n, size] of a fused product [n, Σ sizes], each of whose groups has some of all."""
    cuts = [end // groups for end in itertools.accumulate(sizes[:-1])]
    parts = jnp.split(fused.reshape(len(fused), groups, -1), cuts, axis=2)
    return [part.reshape(len(fused), -1) for part in parts]


class Linear(nn.Module):
    features: int
    precision: str
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        start = nn.initializers.lecun_normal(in_axis=1, out_axis=0)
        y = project(self.param("kernel", start, (self.features, x.shape[-1])), x, self.precision)
        return y + self.param("bias", nn.initializers.zeros, self.features) if self.use_bias else y


class Block(nn.Module):
    """One layer on x [n, width]. The caller does the attending, so it alone knows of caches."""

    shape: Shape

    @nn.compact
    def __call__(
        self, x: Array, data: PyTree, attend: Attend, cross: CrossAttend | None
    ) -> tuple[Array, tuple]:
        shape, n = self.shape, len(x)

        def linear(name: str, features: int, bias: bool, x: Array) -> Array:
            return Linear(features, shape.precision, bias, name=name)(x.reshape(n, -1))

        def input_of(part: str, x: Array) -> Array:
            return x if shape.post_norm else shape.norm(f"{part}_norm")(x)

        def add_output(part: str, bias: bool, x: Array, result: Array) -> Array:
            output = linear(f"{part}_out", shape.width, bias, result)
            x += shape.norm(f"{part}_out_norm")(output) if shape.output_norms else output
            return shape.norm(f"{part}_norm")(x) if shape.post_norm else x

        qkv = linear("qkv", sum(shape.qkv_sizes), shape.qkv_bias, input_of("attention", x))
        queries, keys, values = (
            part.reshape(n, -1, shape.head_size)
            for part in unfuse(qkv, shape.qkv_sizes, shape.head_groups)
        )
        if shape.head_norms:
            queries, keys = shape.norm("query_norm")(queries), shape.norm("key_norm")(keys)
        read, kept = attend(data, queries, Memory(keys, values))
        x = add_output("attention", shape.output_bias, x, read)
        looked = None
        if cross is not None:
            size = shape.heads * shape.head_size
            queries = linear("cross_query", size, shape.cross_bias, input_of("cross", x))
            read, looked = cross(data, queries.reshape(n, shape.heads, -1))
            x = add_output("cross", shape.cross_bias, x, read)
        sizes = [shape.hidden] * (2 if shape.gated else 1)
        fused = linear("mlp_in", sum(sizes), shape.mlp_bias, input_of("mlp", x))
        parts = unfuse(fused, sizes, shape.hidden_groups)
        hidden = ACTIVATIONS[shape.activation](parts[0])
        if shape.gated:
            hidden *= parts[1]
        return add_output("mlp", shape.mlp_bias, x, hidden), (kept, looked)


def init_stack(key: Array, shape: Shape, layers: int, crossed: bool) -> PyTree:
    """Random parameters for `run_stack`."""
    x = jnp.zeros((1, shape.width))

    def echo(data: None, queries: Array, *_: Memory) -> tuple[Array, None]:
        return queries, None

    params = {"norm": shape.norm().init(key, x)["params"]}
    for layer, layer_key in enumerate(jax.random.split(key, layers)):
        block = Block(shape).init(layer_key, x, None, echo, echo if crossed else None)
        params[f"layer_{layer}"] = block["params"]
    return params


def run_stack(
    shape: Shape,
    params: PyTree,
    x: Array,
    data: Sequence[PyTree],
    attend: Attend,
    cross: CrossAttend | None = None,
) -> tuple[Array, tuple, tuple]:
    """A block for each item of `data`, and a norm; also what each block's two attentions gave."""

    @jax.jit  # so that the block is traced once, however many layers there are
    def block(params: PyTree, x: Array, data: PyTree) -> PyTree:
        return Block(shape).apply({"params": params}, x, data, attend, cross)

    def norm(x: Array) -> PyTree:
        return shape.norm().apply({"params": params["norm"]}, x)

    x, extras = norm(x) if shape.post_norm else x, []
    for layer, layer_data in enumerate(data):
        x, extra = block(params[f"layer_{layer}"], x, layer_data)
        extras.append(extra)
    kept, looked = zip(*extras, strict=True)
    return x if shape.post_norm else norm(x), kept, looked
