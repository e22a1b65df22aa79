"""The gated feed-forward block."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.models.layers.context import Context
from jaxserve.models.layers.linear import Linear

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


class GatedMLP(nnx.Module):
    def __init__(
        self, hidden_size: int, width: int, dtype: DTypeLike, *, activation: str = "silu", bias: bool = False
    ) -> None:
        self.activation = activation
        self.values_per_token = 3 * width
        hidden = {"embed": hidden_size}
        self.gate_up = Linear(hidden, {"_half": 2, "mlp": width}, dtype, bias=bias, parts=("_half", (1, 1)))
        self.down = Linear({"mlp": width}, hidden, dtype, bias=bias)

    def __call__(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> Float[Array, "batch tokens hidden"]:
        return self.down(self.activations(x, ctx), ctx)

    def activations(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> Float[Array, "batch tokens width"]:
        both = self.gate_up(x, ctx)
        gate, up = both[:, :, 0].astype(jnp.float32), both[:, :, 1].astype(jnp.float32)
        return (ACTIVATIONS[self.activation](gate) * up).astype(x.dtype)
