"""The one projection that all families use, and the token embedding."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.kernels.matmul import dense
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.params import declare
from jaxserve.sharding.linear import project

type Dims = Mapping[str, int]
"""Sizes by logical axis, in order.

A name that starts with an underscore only describes the axis, which is not split.
"""


class Linear(nnx.Module):
    """A weight of shape `[*outputs, *inputs]`.

    Several checkpoint matrices can be fused into it: `parts` names an output axis and how much of it each one takes.
    `copies` says, for each part, how many times in a row the weight's first axis repeats each of that part's entries.
    """

    def __init__(
        self,
        inputs: Dims,
        outputs: Dims,
        dtype: DTypeLike,
        *,
        bias: bool = False,
        parts: tuple[str, tuple[int, ...]] | None = None,
        copies: tuple[int, ...] | None = None,
    ) -> None:
        axes = tuple(None if name.startswith("_") else name for name in (*outputs, *inputs))
        self.output_rank = len(outputs)
        self.parts = None if parts is None else (list(outputs).index(parts[0]), parts[1])
        self.copies = copies
        std = math.prod(inputs.values()) ** -0.5
        self.weight = declare((*outputs.values(), *inputs.values()), dtype, axes, std=std)
        self.bias = declare(tuple(outputs.values()), dtype, axes[: len(outputs)], std=0.1) if bias else None

    def __call__(self, x: Float[Array, "batch tokens *inputs"], ctx: Context) -> Float[Array, "batch tokens *outputs"]:
        if ctx.layout is None:
            y = dense(x, self.weight[...])
        else:
            axes = self.weight.logical_axes
            y = project(ctx.layout, x, self.weight[...], axes[: self.output_rank], axes[self.output_rank :])
        return y if self.bias is None else y + self.bias[...]

    def unsummed(self, x: Array, ctx: Context) -> Float[Array, "parts batch tokens *outputs"]:
        """Each device's part of the result, for a caller that has a sum of its own to add it to. There is no bias."""
        if ctx.layout is None:
            return self(x, ctx)[None]
        axes, rank = self.weight.logical_axes, self.output_rank
        return project(ctx.layout, x, self.weight[...], axes[:rank], axes[rank:], add_up=False)


class Embedding(nnx.Module):
    """A `[vocabulary, hidden]` table, read by rows or used as the output head."""

    def __init__(
        self, vocab_size: int, hidden_size: int, dtype: DTypeLike, *, std: float, shares: int = 1, scale: float = 1.0
    ) -> None:
        self.scale = scale
        rows = None if vocab_size % shares else "vocab"  # An odd vocabulary is no reason to refuse a layout.
        self.weight = declare((vocab_size, hidden_size), dtype, (rows, "embed"), std=std)

    def __call__(self, ids: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens hidden"]:
        # Under `jit` an id cannot be checked. NaN is better than the silent clamp that JAX would apply.
        rows = self.weight[...].at[ids].get(mode="fill", fill_value=math.nan, wrap_negative_indices=False)
        return rows if self.scale == 1 else rows * jnp.asarray(self.scale, rows.dtype)

    def logits(self, h: Float[Array, "*any hidden"]) -> Float[Array, "*any vocab"]:
        weight = self.weight[...]
        rows = h.astype(weight.dtype).reshape(1, -1, h.shape[-1])
        return dense(rows, weight, jnp.float32).reshape(*h.shape[:-1], -1)
