"""The gated feed-forward block."""

import functools
from collections.abc import Callable

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.experts import SILU, TANH_GELU
from jaxserve.kernels.matmul import gated
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import FeedForwardOutput
from jaxserve.models.layers.linear import Linear

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
_GATES = {"silu": SILU, "gelu_pytorch_tanh": TANH_GELU}
"""The activations that kernels have."""


class GatedMLP(nnx.Module):
    experts_per_token = 0

    def __init__(
        self, hidden_size: int, width: int, dtype: DTypeLike, *, activation: str = "silu", bias: bool = False
    ) -> None:
        self.activation = activation
        hidden = {"embed": hidden_size}
        # `[2, width, in]`, so that a device has the same share of the gate and of what it gates.
        self.gate_up = Linear(hidden, {"_half": 2, "mlp": width}, dtype, bias=bias, parts=("_half", (1, 1)))
        self.down = Linear({"mlp": width}, hidden, dtype, bias=bias)

    @property
    def sites(self) -> dict[str, tuple[int, ...]]:
        return {"neurons": self.down.input_shape}

    def values_per_token(self, *, shares: int, groups: int) -> int:
        return 3 * self.down.input_shape[0] // shares

    def __call__(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> FeedForwardOutput:
        result, parts = self.down.with_parts(ctx.at("neurons", self.activations(x, ctx)), ctx)
        return FeedForwardOutput(result, {}, parts)

    def activations(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> Float[Array, "batch tokens width"]:
        if (gate := _GATES.get(self.activation)) is not None:
            return self.gate_up.gated(x, ctx, gate)
        return gated(self.gate_up(x, ctx), ACTIVATIONS[self.activation])
