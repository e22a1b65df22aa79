"""`forward` with the arithmetic of `enable_deterministic_inference`.

Values come from the engine's own path, through a cache that lasts for one call. Gradients come from the references.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxserve.checkpoint.lora.adapters import Adapter, arrange, sites_of
from jaxserve.kernels.ops import Ops, choose_ops
from jaxserve.kernels.paged import SPARE_PAGE, PagedBatch
from jaxserve.models.determinism import check_has_fixed_order
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import PagedView
from jaxserve.models.layers.decoder import Decoder, StackOutput
from jaxserve.models.layers.edits import Edits
from jaxserve.models.sites import Taps
from jaxserve.sharding.mesh import Layout, Sizes

_PAGE_SIZE = 64
_KEPT = ("entering", "records", "routed_experts")


class Inputs(NamedTuple):
    ids: Int[Array, "batch length"]
    ctx: Context
    lora: Adapter | None
    steer: Callable[[int, Array], Array] | None
    """A pytree, so that its vectors get gradients."""


class _Unsplit(Layout):
    """One device, whichever holds the arrays."""

    def map(self, body: Any, inputs: Any, outputs: Any) -> Any:
        return body


def served_ops(model: Decoder) -> Ops:
    """Those that an engine would choose for it."""
    check_has_fixed_order(model, "deterministic=True")
    held_by = jax.typeof(model.embed.weight[...]).sharding.mesh.abstract_device
    device = jax.local_devices(backend=held_by and held_by.platform)[0]
    return choose_ops(model.kernel_needs, device, deterministic=True)


def run_as_served(model: Decoder, inputs: Inputs, captured: tuple[str, ...], ops: Ops) -> StackOutput:
    return _with_gradients(_through_a_cache, _without_a_cache, ops, captured, model, inputs)


def as_served(function: Callable[..., Any], ops: Ops, *arguments: Any) -> Any:
    """For a function that needs no cache, such as the head."""
    return _with_gradients(_call, _call_again, ops, function, *arguments)


def _call(ops: Ops, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _call_again(result: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _value(served: Callable[..., Any], reference: Any, ops: Ops, static: Any, *arguments: Any) -> Any:
    # The barrier keeps XLA from computing with a caller's constants while it compiles, which it does in another way.
    return ops.pinned(functools.partial(served, ops, static))(*jax.lax.optimization_barrier(arguments))


def _forward(served: Any, reference: Any, ops: Ops, static: Any, *arguments: Any) -> tuple[Any, Any]:
    result = _value(served, reference, ops, static, *arguments)
    return result, (result, arguments)


def _backward(served: Any, reference: Callable[..., Any], ops: Ops, static: Any, saved: Any, cotangent: Any) -> Any:
    result, arguments = saved
    return jax.vjp(functools.partial(reference, result, static), *arguments)[1](cotangent)


_with_gradients = jax.custom_vjp(_value, nondiff_argnums=(0, 1, 2, 3))
_with_gradients.defvjp(_forward, _backward)


def _without_a_cache(served: StackOutput, captured: tuple[str, ...], model: Decoder, inputs: Inputs) -> StackOutput:
    """With the served routing, since rounding could make a token choose other experts here."""
    edits = _edits(model, inputs, captured)._replace(routed_experts=served.routed_experts())
    return _kept(model(model.embed(inputs.ids), replace(inputs.ctx, remat=True), edits=edits, ids=inputs.ids))


def _through_a_cache(ops: Ops, captured: tuple[str, ...], model: Decoder, inputs: Inputs) -> StackOutput:
    """The batch as one step of the engine: its sequences end to end, and all padding after them."""
    present = inputs.ctx.present
    order = jnp.argsort(~present.ravel())

    def packed(array: Array) -> Array:
        return array.reshape(-1, *array.shape[2:])[order][None]

    def unpacked(array: Array) -> Array:
        return array[0, jnp.argsort(order)].reshape(*present.shape, *array.shape[2:])

    ids, *placed = map(packed, (inputs.ids, inputs.ctx.positions, inputs.ctx.rope_lengths, present))
    ctx = Context(placed[0], placed[1], placed[2], ops=ops, layout=_Unsplit.of(Sizes()))
    batch = _own_pages(present, order // present.shape[1], ctx)
    pages = (batch.page_table.size + 1, _PAGE_SIZE)
    caches = jax.tree.map(lambda spec: PagedView(jnp.zeros(pages + spec.shape, model.dtype), batch), model.cache_specs)
    edits = _edits(model, inputs, captured)
    if (steer := edits.steer) is not None:
        edits = edits._replace(steer=lambda index, x: packed(steer(index, unpacked(x))))
    return jax.tree.map(unpacked, _kept(model(model.embed(ids), ctx, caches, edits, ids)))


def _own_pages(present: Bool[Array, "batch length"], rows: Int[Array, " tokens"], ctx: Context) -> PagedBatch:
    count, width = len(present), -(-present.shape[1] // _PAGE_SIZE)
    table = SPARE_PAGE + 1 + jnp.arange(count * width, dtype=jnp.int32).reshape(count, width)
    addresses = jnp.where(ctx.present[0], table[rows, 0] * _PAGE_SIZE + ctx.positions[0], SPARE_PAGE * _PAGE_SIZE)
    lengths = present.sum(1, dtype=jnp.int32)
    batch = PagedBatch(lengths, lengths, jnp.arange(count, dtype=jnp.int32), table, addresses)
    return jax.tree.map(lambda array: array[None], batch)


def _edits(model: Decoder, inputs: Inputs, captured: tuple[str, ...]) -> Edits:
    layers = None if inputs.lora is None else arrange(model, inputs.lora, sites_of(model))
    return Edits(layers, inputs.steer, taps=Taps(captured=captured))


def _kept(output: StackOutput) -> StackOutput:
    captures: Any = [{key: value for key, value in layer.items() if key in _KEPT} for layer in output.captures]
    return StackOutput(output.hidden, [], captures)
