"""The gated feed-forward block."""

import functools
from collections.abc import Callable

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.matmul import gated
from jaxserve.kernels.ops import Need
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import FeedForwardOutput
from jaxserve.models.layers.linear import Linear
from jaxserve.sharding.linear import project

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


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
    def needs(self) -> tuple[Need, ...]:
        """One op can do the product and the activation, if nothing comes between them."""
        first = self.gate_up
        plain = self.activation == "silu" and first.kind is None and first.sections is None and first.bias is None
        return (Need.of("gated_dense"),) if plain else ()

    @property
    def sites(self) -> dict[str, tuple[int, ...]]:
        return {"neurons": self.down.input_shape}

    def values_per_token(self, *, shares: int, groups: int) -> int:
        return 3 * self.down.input_shape[0] // shares

    def __call__(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> FeedForwardOutput:
        return FeedForwardOutput(self.down(ctx.at("neurons", self.activations(x, ctx)), ctx), {})

    def activations(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> Float[Array, "batch tokens width"]:
        first = self.gate_up
        if not self.needs or ctx.layout is None or ctx.low_rank(first.role) is not None:
            return gated(first(x, ctx), ACTIVATIONS[self.activation])

        def as_one_half(x: Array, weight: Array) -> Array:
            return ctx.ops["gated_dense"](x, weight)[:, :, None]

        return project(ctx.layout, x, first.matrix, as_one_half, first.output_axes, first.input_axes)[:, :, 0]
