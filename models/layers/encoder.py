"""The blocks of bidirectional encoders, for text and for images."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.models.config import Settings
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.linear import Dims, Linear
from jaxserve.models.layers.params import declare


def _exact_gelu(x: Array) -> Array:
    """By erf. `jax.nn.gelu` goes by erfc, which XLA expands into several times as many operations."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


# The tanh form is left as JAX writes it, which is the pattern that XLA can fold into the product before it.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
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
    def from_config(
        cls,
        config: Settings,
        *,
        activation: str,
        eps: float,
        replicated: bool = False,
        keys: tuple[str, str] = ("hidden_act", "layer_norm_eps"),
    ) -> "EncoderConfig":
        """The sizes default to the base model's, which BERT and SigLIP share. `keys` name the activation and eps."""
        hidden_size, heads = config.integer("hidden_size", 768), config.integer("num_attention_heads", 12)
        if hidden_size % heads:
            raise config.refuse("num_attention_heads", f"a divisor of hidden_size ({hidden_size})")
        width, layers = config.integer("intermediate_size", 3072), config.integer("num_hidden_layers", 12)
        activation, eps = config.choice(keys[0], ACTIVATIONS, activation), config.number(keys[1], eps)
        return cls(hidden_size, heads, width, layers, activation, eps, replicated)

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    def dims(self, axis: str, size: int | None = None) -> Dims:
        """One logical axis, of the hidden size unless another is given."""
        return {"_" * self.replicated + axis: size or self.hidden_size}


class LayerNorm(nnx.Module):
    def __init__(self, size: int, eps: float, dtype: DTypeLike, *, bias: bool = True) -> None:
        self.eps = eps
        self.weight = declare((size,), dtype, (None,), mean=1.0, std=0.1)
        self.bias = declare((size,), dtype, (None,), std=0.1) if bias else None

    def __call__(self, x: Float[Array, "*any size"]) -> Float[Array, "*any size"]:
        """Computed in float32, and returned in the weights' type."""
        wide = x.astype(jnp.float32)
        centred = wide - jnp.mean(wide, axis=-1, keepdims=True)
        scale = jax.lax.rsqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + self.eps)
        scaled = centred * scale * self.weight[...]
        return (scaled if self.bias is None else scaled + self.bias[...]).astype(self.weight.dtype)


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
        q, k, v = self.project(x, ctx)
        return self.out(attend(q, k, v, scale=q.shape[-1] ** -0.5).reshape(x.shape), ctx)

    def project(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> list[Array]:
        """The queries, the keys and the values."""
        return [part(x, ctx).reshape(*x.shape[:2], self.heads, -1) for part in (self.q, self.k, self.v)]


class MLP(nnx.Module):
    def __init__(self, config: EncoderConfig, dtype: DTypeLike) -> None:
        self.activation = config.activation
        hidden, width = config.dims("embed"), config.dims("mlp", config.width)
        self.up = Linear(hidden, width, dtype, bias=True)
        self.down = Linear(width, hidden, dtype, bias=True)

    def __call__(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> Float[Array, "batch tokens hidden"]:
        return self.down(ACTIVATIONS[self.activation](self.up(x, ctx)), ctx)


class EncoderLayer(nnx.Module):
    """A layer's weights. The family decides whether each norm comes before its block or after it."""

    def __init__(self, config: EncoderConfig, dtype: DTypeLike) -> None:
        self.attention = BidirectionalAttention(config, dtype)
        self.attention_norm = LayerNorm(config.hidden_size, config.eps, dtype)
        self.mlp = MLP(config, dtype)
        self.mlp_norm = LayerNorm(config.hidden_size, config.eps, dtype)
