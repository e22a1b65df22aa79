"""Normalisation, computed in float32."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.store import Norm, add_norm
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.params import declare


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, dtype: DTypeLike, *, offset: float = 0.0) -> None:
        self.eps, self.offset = eps, offset
        self.weight = declare((size,), dtype, (None,), mean=1.0 - offset, std=0.1)

    @property
    def plain(self) -> Norm:
        """As ops take it."""
        return Norm(self.weight[...], self.eps, self.offset)

    def __call__(self, x: Float[Array, "*any size"]) -> Float[Array, "*any size"]:
        return self.plain(x)

    def as_after_adding(self, stream: Float[Array, "batch tokens size"], ctx: Context) -> Array:
        """In deterministic mode with the same bits, so that an edit of a neighbour's stream changes nothing."""
        return (
            self.after_adding(stream, jnp.zeros_like(stream)[None], ctx)[1] if ctx.ops.deterministic else self(stream)
        )

    def after_adding(
        self, stream: Float[Array, "batch tokens size"], parts: Float[Array, "parts batch tokens size"], ctx: Context
    ) -> tuple[Array, Array]:
        """The stream with a block's result added, and that normalised."""
        if ctx.layout is None or self.weight.ndim > 1 or "add_norm" not in ctx.ops.tuned:
            return add_norm(stream, parts, self.plain)

        def on_device(stream: Array, parts: Array, norm: Norm) -> tuple[Array, ...]:
            rows = stream.reshape(-1, stream.shape[2])
            return tuple(
                y.reshape(stream.shape) for y in ctx.ops["add_norm"](rows, parts.reshape(-1, *rows.shape), norm)
            )

        joined, normed = ctx.layout.map(on_device, (("groups",), (None, "groups"), ()), ("groups",))(
            stream, parts, self.plain
        )
        return joined, normed
