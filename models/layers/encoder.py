"""The blocks of bidirectional encoders, for text and for images."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.matmul import einsum32
from jaxserve.models.config import Settings
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.linear import Dims, Linear
from jaxserve.models.layers.params import declare


def _exact_gelu(x: Array) -> Array:
    """By erf. `jax.nn.gelu` goes by erfc, which XLA expands into several times as many operations."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


# The tanh form is left as JAX writes it, which is the pattern that XLA can fold into the product before it.
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": _exact_gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
}


@dataclass(frozen=True)
class EncoderConfig:
    hidden_size: int
    heads: int
    width: int
    num_layers: int
    activation: str
    eps: float
    replicated: bool = False
    """Every device holds the whole of every weight."""

    @classmethod
    def from_config(cls, config: Settings, *, activation: str, eps: float, replicated: bool = False) -> "EncoderConfig":
        """The sizes default to the base model's, which BERT and SigLIP share."""
        hidden_size, heads = config.integer("hidden_size", 768), config.integer("num_attention_heads", 12)
        if hidden_size % heads:
            raise config.refuse("num_attention_heads", f"a divisor of hidden_size ({hidden_size})")
        width, layers = config.integer("intermediate_size", 3072), config.integer("num_hidden_layers", 12)
        activation, eps = config.choice("hidden_act", _ACTIVATIONS, activation), config.number("layer_norm_eps", eps)
        return cls(hidden_size, heads, width, layers, activation, eps, replicated)

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    def dims(self, axis: str, size: int | None = None) -> Dims:
        """One logical axis, of the hidden size unless another is given."""
        return {"_" * self.replicated + axis: size or self.hidden_size}


class LayerNorm(nnx.Module):
    def __init__(self, size: int, eps: float, dtype: DTypeLike) -> None:
        self.eps = eps
        self.weight = declare((size,), dtype, (None,), mean=1.0, std=0.1)
        self.bias = declare((size,), dtype, (None,), std=0.1)

    def __call__(self, x: Float[Array, "*any size"]) -> Float[Array, "*any size"]:
        """Computed in float32, and returned in the weights' type."""
        wide = x.astype(jnp.float32)
        centred = wide - jnp.mean(wide, axis=-1, keepdims=True)
        scale = jax.lax.rsqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + self.eps)
        return (centred * scale * self.weight[...] + self.bias[...]).astype(self.weight.dtype)


class BidirectionalAttention(nnx.Module):
    """The projections are not fused: the kernels take three arrays, and slicing one product would copy it."""

    def __init__(self, config: EncoderConfig, dtype: DTypeLike) -> None:
        self.heads = config.heads
        hidden, heads = config.dims("embed"), config.dims("heads")
        self.q, self.k, self.v = (Linear(hidden, heads, dtype, bias=True) for _ in range(3))
        self.out = Linear(heads, hidden, dtype, bias=True)

    def __call__(
        self, x: Float[Array, "batch tokens hidden"], ctx: Context, attend: Callable[..., Array]
    ) -> Float[Array, "batch tokens hidden"]:
        """`attend(q, k, v, scale=...)` works on `[batch, tokens, heads, dim]`, and decides which keys a query sees."""
        q, k, v = (project(x, ctx).reshape(*x.shape[:2], self.heads, -1) for project in (self.q, self.k, self.v))
        return self.out(attend(q, k, v, scale=q.shape[-1] ** -0.5).reshape(x.shape), ctx)

    def maps(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> Float[Array, "batch heads tokens tokens"]:
        q, k = (project(x, ctx).reshape(*x.shape[:2], self.heads, -1) for project in (self.q, self.k))
        return jax.nn.softmax(einsum32("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5, where=ctx.present[:, None, None])


class MLP(nnx.Module):
    def __init__(self, config: EncoderConfig, dtype: DTypeLike) -> None:
        self.activation = config.activation
        hidden, width = config.dims("embed"), config.dims("mlp", config.width)
        self.up = Linear(hidden, width, dtype, bias=True)
        self.down = Linear(width, hidden, dtype, bias=True)

    def __call__(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> Float[Array, "batch tokens hidden"]:
        return self.down(_ACTIVATIONS[self.activation](self.up(x, ctx)), ctx)


class EncoderLayer(nnx.Module):
    """A layer's weights. The family decides whether each norm comes before its block or after it."""

    def __init__(self, config: EncoderConfig, dtype: DTypeLike) -> None:
        self.attention = BidirectionalAttention(config, dtype)
        self.attention_norm = LayerNorm(config.hidden_size, config.eps, dtype)
        self.mlp = MLP(config, dtype)
        self.mlp_norm = LayerNorm(config.hidden_size, config.eps, dtype)
