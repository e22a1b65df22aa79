"""The one projection that all families use, and the token embedding."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.kernels.experts import Gate
from jaxserve.kernels.low_rank import own_slot
from jaxserve.kernels.matmul import added_up, dense, finished, narrow_dense, wide_dense
from jaxserve.kernels.ops import Need
from jaxserve.kernels.quantized import Quantized, Weight, as_floats
from jaxserve.kernels.weight_formats import Row, WeightFormat
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.edits import LowRank, slot_by_slot
from jaxserve.models.layers.params import NonTrainable, declare
from jaxserve.sharding.linear import project
from jaxserve.sharding.mesh import Axes

type Dims = Mapping[str, int]
"""Sizes by logical axis, in order.

A name that starts with an underscore only describes the axis, which is not split.
"""


class Linear(nnx.Module):
    """A weight of shape `[*outputs, *inputs]`.

    Several checkpoint matrices can be fused into it: `parts` names an output axis and how much of it each one takes.
    `copies` says, for each part, how many times in a row the weight's first axis repeats each of that part's entries.
    Parts that are stored in different ways are held by `sections`, and there is then no `weight`.
    """

    op = "quantized_dense"
    """What multiplies by it when it is quantized."""

    def __init__(
        self,
        inputs: Dims,
        outputs: Dims,
        dtype: DTypeLike,
        *,
        bias: bool = False,
        parts: tuple[str, tuple[int, ...]] | None = None,
        copies: tuple[int, ...] | None = None,
        quantizable: bool = True,
    ) -> None:
        axes = tuple(None if name.startswith("_") else name for name in (*outputs, *inputs))
        self.output_rank = len(outputs)
        self.parts = None if parts is None else (list(outputs).index(parts[0]), parts[1])
        self.copies = copies
        self.quantizable, self.dtype = quantizable, jnp.dtype(dtype)
        self.output_shape, self.output_axes = tuple(outputs.values()), axes[: len(outputs)]
        self.input_shape, self.input_axes = tuple(inputs.values()), axes[len(outputs) :]
        self.scales: nnx.Variable | None = nnx.data(None)
        self.extra: nnx.Variable | None = nnx.data(None)
        self.outer: nnx.Variable | None = nnx.data(None)
        self.order: nnx.Variable | None = nnx.data(None)
        self.sections: nnx.List[Linear] | None = nnx.data(None)
        self.first_part = 0
        self.role = ""
        """Its path within a decoder's layer, by which adapters name it."""
        self.store_as(None)
        self.bias = declare(self.output_shape, dtype, self.output_axes, std=0.1) if bias else None

    def store_as(
        self, format: WeightFormat | None, group: int = 0, shares: int = 1, scale_dtype: DTypeLike | None = None
    ) -> None:
        """Declares the weight anew: in floats, or in a `format`. The other arguments are those of a `Row`."""
        self.format, self.group, inputs = format, group, math.prod(self.input_shape)
        self.scales = self.extra = self.outer = self.order = self.sections = None
        self.needs: tuple[Need, ...] = ()
        if format is None:
            shape, axes = (*self.output_shape, *self.input_shape), (*self.output_axes, *self.input_axes)
            self.weight = declare(shape, self.dtype, axes, std=inputs**-0.5)
            return
        axes = (*self.output_axes, self.input_axes[0])
        for name, array in format.arrays(Row(inputs, group, shares, scale_dtype)).items():
            shape = (*self.output_shape, array.length)
            setattr(self, name, declare(shape, array.dtype, axes, mean=array.mean, std=array.std, kind=NonTrainable))
        need = Need.of(
            self.op,
            group=group if group * shares < inputs else 0,
            nibbles=group if format.bits == 4 else 0,
            untuned=format.triton_unpack is None,
        )
        self.needs = (need,)

    @property
    def kind(self) -> str | None:
        """The name of the weight's format; None for floats."""
        return None if self.format is None else self.format.name

    def divide(self, counts: Sequence[int]) -> list["Linear"]:
        """Declares the weight anew, in floats, as sections of so many parts each. Returns what holds each section."""
        self.store_as(None)
        if self.parts is None or len(counts) == 1:
            return [self]
        (axis, sizes), sections = self.parts, [nnx.clone(self) for _ in counts]
        for index, section in enumerate(sections):
            own = slice(sum(counts[:index]), sum(counts[: index + 1]))
            section.first_part, section.parts, section.bias, section.role = own.start, (axis, sizes[own]), None, ""
            section.copies = self.copies and self.copies[own]
            section.output_shape = (*self.output_shape[:axis], sum(sizes[own]), *self.output_shape[axis + 1 :])
            section.store_as(None)
        del self.weight
        self.sections = nnx.List(sections)
        return sections

    def reorder(self) -> None:
        """Declares `order`: the input that each column of a quantized weight takes."""
        self.order = self._declare_order((), ())

    def _declare_order(self, shape: tuple[int, ...], axes: Axes) -> nnx.Variable:
        inputs = math.prod(self.input_shape)
        spread = (inputs - 1) / 12**0.5
        return declare((*shape, inputs), jnp.int32, (*axes, None), mean=inputs / 2, std=spread, kind=NonTrainable)

    @property
    def holders(self) -> list["Linear"]:
        """What has a `weight`: the sections, or else this."""
        return [self] if self.sections is None else list(self.sections)

    @property
    def matrix(self) -> Weight:
        if self.format is None or self.scales is None:
            return self._tied(self.weight[...])
        optional = (None if part is None else part[...] for part in (self.extra, self.outer))
        return Quantized(self.weight[...], self.scales[...], self.format, *optional)

    def __call__(self, x: Float[Array, "batch tokens *inputs"], ctx: Context) -> Float[Array, "batch tokens *outputs"]:
        if (y := self._in_one_op(x, ctx, None)) is None:
            y = self.with_adapters(self._multiply(x, ctx, add_up=True), x, ctx)
        return y if self.bias is None else y + self._tied(self.bias[...])

    def with_parts(self, x: Array, ctx: Context) -> tuple[Array, Float[Array, "parts batch tokens *outputs"] | None]:
        """The result, and if a kernel may have split its sum, the parts. A reader of those saves a launch."""
        if not self._is_bare(ctx) or ctx.layout is None or ctx.layout.mesh_axes(*self.input_axes):
            return self(x, ctx), None
        parts = self._multiply(x, ctx, add_up=False)
        return added_up(parts), parts

    def gated(self, x: Array, ctx: Context, gate: Gate) -> Float[Array, "batch tokens width"]:
        """Its two halves through `gate`: in the product's own kernel, if nothing comes between them."""
        if self._is_bare(ctx):
            return self._multiply(x, ctx, add_up=True, gate=gate)[:, :, 0]
        y = self._in_one_op(x, ctx, gate) if self.bias is None else None
        return finished(self(x, ctx), gate, in_parts=False) if y is None else y

    def _in_one_op(self, x: Array, ctx: Context, gate: Gate | None) -> Array | None:
        """The product with its adapters. None without any, on several devices, and in deterministic mode."""
        low_rank, layout = ctx.low_rank(self.role), ctx.layout
        if low_rank is None or layout is None or layout.mesh.size > 1 or ctx.ops.deterministic:
            return None
        if low_rank.stretch is None and self.sections is None:
            parts = self._multiply(x, ctx, add_up=False)
        else:
            parts = low_rank.stretched(self._multiply(x, ctx, add_up=True), ctx.lora_slots)[None]
        run = layout.map(functools.partial(ctx.ops["add_low_rank"], gate=gate), [()] * 5, ())
        return run(parts, x, low_rank.a, low_rank.b, ctx.lora_slots)

    def _is_bare(self, ctx: Context) -> bool:
        return self.bias is None and self.sections is None and ctx.low_rank(self.role) is None

    def with_adapters(self, y: Array, x: Array, ctx: Context) -> Array:
        """From the product of `x` and the weight."""
        low_rank = ctx.low_rank(self.role)
        return y if low_rank is None else low_rank.stretched(y, ctx.lora_slots) + self._adapted(x, low_rank, ctx)

    def in_floats(self) -> Float[Array, "*outputs inputs"]:
        """The weight in float32, however it is stored."""
        if self.sections is not None and self.parts is not None:
            return jnp.concatenate([section.in_floats() for section in self.sections], self.parts[0])
        weight = as_floats(self.matrix, jnp.float32).astype(jnp.float32).reshape(*self.output_shape, -1)
        return weight if self.order is None else weight[..., jnp.argsort(self.order[...])]

    def _tied(self, values: Array) -> Array:
        if self.parts is None or self.copies is None or max(self.copies) == 1:
            return values
        return _tie_copies(values, *self.parts, self.copies)

    def unsummed(self, x: Array, ctx: Context) -> Float[Array, "parts batch tokens *outputs"]:
        """All devices' parts of the result, for a caller that has a sum of its own to add it to. There is no bias."""
        parts = self._multiply(x, ctx, add_up=False)
        if (low_rank := ctx.low_rank(self.role)) is None:
            return parts
        return low_rank.stretched(parts, ctx.lora_slots) + self._adapted(x, low_rank, ctx) / len(parts)

    def _adapted(self, x: Array, low_rank: LowRank, ctx: Context) -> Array:
        def times(multiply: Callable[..., Array], x: Array, weight: Array, *axes: Axes) -> Array:
            return multiply(x, weight) if ctx.layout is None else project(ctx.layout, x, weight, multiply, *axes)

        if ctx.ops.deterministic:
            return slot_by_slot(low_rank, ctx.lora_slots, lambda a, b: dense(dense(x, a), b))
        h = own_slot(times(narrow_dense, x, low_rank.a, (None, None), self.input_axes), ctx.lora_slots)
        return times(dense, h, low_rank.b, self.output_axes, (None, None))

    def _multiply(self, x: Array, ctx: Context, add_up: bool, gate: Gate | None = None) -> Array:
        if self.sections is not None and self.parts is not None:
            results = [section._multiply(x, ctx, add_up) for section in self.sections]
            return jnp.concatenate(results, self.parts[0] - self.output_rank)
        if self.order is not None:  # Outside `project`, since a device's columns take inputs that others hold.
            x = jnp.take(x.reshape(*x.shape[:2], -1), self.order[...], axis=2, mode="clip")

        def multiply(x: Array, weight: Weight) -> Array:
            y = ctx.ops["dense" if self.format is None else "quantized_dense"](
                x, weight, gate=gate, in_parts=not add_up
            )
            return y if gate is None else y[:, :, None]  # One half, so that it has the weight's axes.

        if ctx.layout is None:
            return multiply(x, self.matrix)
        inputs = self.weight.logical_axes[self.output_rank :]
        return project(ctx.layout, x, self.matrix, multiply, self.output_axes, inputs, add_up=add_up)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _tie_copies(values: Array, axis: int, sizes: tuple[int, ...], copies: tuple[int, ...]) -> Array:
    """`values`. The copies of an entry are one parameter, so each gets the sum of their gradients."""
    return values


def _sum_over_copies(
    axis: int, sizes: tuple[int, ...], copies: tuple[int, ...], _: None, gradient: Array
) -> tuple[Array]:
    parts = jnp.split(gradient, np.cumsum(sizes)[:-1], axis)
    sums = (
        part.reshape(-1, count, *part.shape[1:]).sum(1).repeat(count, 0)
        for part, count in zip(parts, copies, strict=True)
    )
    return (jnp.concatenate(list(sums), axis),)


_tie_copies.defvjp(lambda values, *_: (values, None), _sum_over_copies)


class Embedding(nnx.Module):
    """A `[vocabulary, hidden]` table, read by rows or used as the output head."""

    def __init__(
        self, vocab_size: int, hidden_size: int, dtype: DTypeLike, *, std: float, shares: int = 1, scale: float = 1.0
    ) -> None:
        self.scale = scale
        rows = None if vocab_size % shares else "vocab"  # An odd vocabulary is no reason to refuse a layout.
        self.weight = declare((vocab_size, hidden_size), dtype, (rows, "embed"), std=std)

    def __call__(self, ids: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens hidden"]:
        rows = self.unscaled(ids)
        return rows if self.scale == 1 else rows * jnp.asarray(self.scale, rows.dtype)

    def unscaled(self, ids: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens hidden"]:
        # Under `jit` an id cannot be checked. NaN is better than the silent clamp that JAX would apply.
        return self.weight[...].at[ids].get(mode="fill", fill_value=math.nan, wrap_negative_indices=False)

    def logits(self, h: Float[Array, "*any hidden"]) -> Float[Array, "*any vocab"]:
        weight = self.weight[...]
        rows = h.astype(weight.dtype).reshape(1, -1, h.shape[-1])
        return wide_dense(rows, weight).reshape(*h.shape[:-1], -1)
