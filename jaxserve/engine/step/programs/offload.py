"""The programs that gather cached pages into a block, and scatter one. Their size is the number of a pool."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from jaxserve.engine.scheduling.host_cache import BlockSize, HostCache
from jaxserve.engine.step.programs.program import Program, TraceContext
from jaxserve.engine.step.programs.state import DeviceState, Shapes
from jaxserve.errors import InvalidArgumentError, gigabytes
from jaxserve.models.layers.contracts import PagedSpec
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.moe import StackedLinear

_BLOCK_BYTES, _BLOCK_PAGES = 2**27, 32
_CPU_FLOPS, _ACCELERATOR_FLOPS = 10, 16_000
"""What a device computes while one byte is copied: about 50 GFLOP/s against 5 GB/s, and 400 TFLOP/s against 25."""


def _in_pool(modules: Any, limits: Any, state: DeviceState, pool: int) -> list[dict[int, Any]]:
    """Its arrays, by their places among the leaves of the target's and the draft's pools.

    Those that are alike come together. A block has them as one array, since each transfer has a cost of its own.
    """
    windows, alike = [kind.window for kind in limits.kinds], dict[Any, dict[int, Any]]()
    specs = jax.tree.leaves([module and module.cache_specs for module in modules])
    for index, (spec, array) in enumerate(zip(specs, jax.tree.leaves((state.pools, state.drafter_pools)), strict=True)):
        if pool == (windows.index(spec.window) if isinstance(spec, PagedSpec) else len(windows)):
            alike.setdefault((spec.axes, array.shape, array.dtype), {})[index] = array
    return list(alike.values())


def _entries(context: TraceContext, pages: Int[Array, " block"]) -> Array:
    """Snapshots lie after the slots' states. 0 is the spare page, or the spare state."""
    is_states = context.size == len(context.limits.kinds)
    return pages + (pages > 0) * context.limits.max_running if is_states else pages


def _gather(context: TraceContext, state: DeviceState, pages: Array) -> tuple[DeviceState, list[Array]]:
    own = _in_pool((context.model, context.drafter), context.limits, state, context.size)
    return state, [jnp.stack([array[_entries(context, pages)] for array in arrays.values()]) for arrays in own]


def _scatter(context: TraceContext, state: DeviceState, pages: Array, block: list[Array]) -> tuple[DeviceState, None]:
    leaves, structure = jax.tree.flatten((state.pools, state.drafter_pools))
    own = _in_pool((context.model, context.drafter), context.limits, state, context.size)
    for arrays, stacked in zip(own, block, strict=True):
        for index, values in zip(arrays, stacked, strict=True):
            leaves[index] = leaves[index].at[_entries(context, pages)].set(values)
    pools, drafter_pools = jax.tree.unflatten(structure, leaves)
    return state._replace(pools=pools, drafter_pools=drafter_pools), None


def block_types(shapes: Shapes, pool: int) -> list[jax.ShapeDtypeStruct]:
    """Each is `[arrays, pages, ...]`."""
    own = _in_pool(shapes.structure.unflatten(shapes.weights), shapes.limits, shapes.state, pool)
    each = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for arrays in own for array in arrays.values())
    in_pool = [*(kind.pages for kind in shapes.limits.kinds), shapes.limits.snapshots or 0][pool]
    pages = max(min(_BLOCK_BYTES // max(each, 1), _BLOCK_PAGES, in_pool // 4), 1)

    def stacked(like: Any, *others: Any) -> jax.ShapeDtypeStruct:
        sharding = like.sharding.update(spec=jax.P(None, *like.sharding.spec))
        return like.update(shape=(1 + len(others), pages, *like.shape[1:]), sharding=sharding)

    return [stacked(*arrays.values()) for arrays in own]


def _pools(shapes: Shapes) -> range:
    return range((len(shapes.limits.kinds) + bool(shapes.limits.snapshots)) * shapes.limits.offloads)


def _pages_type(shapes: Shapes, pool: int) -> Any:
    return shapes.whole(block_types(shapes, pool)[0].shape[1])


GATHER_PAGES = Program(
    name="gather_pages",
    function=_gather,
    inputs=lambda shapes, pool, _: (_pages_type(shapes, pool),),
    sizes=_pools,
    reads=("pools", "drafter_pools"),
    weights="all",
    result=None,
)
SCATTER_PAGES = Program(
    name="scatter_pages",
    function=_scatter,
    inputs=lambda shapes, pool, _: (_pages_type(shapes, pool), block_types(shapes, pool)),
    sizes=_pools,
    updates=("pools", "drafter_pools"),
    weights="all",
)


def host_cache(shapes: Shapes, room: float) -> HostCache:
    """One of `room` bytes, which knows what this model's pages cost to copy and to compute."""
    blocks = [block_types(shapes, pool) for pool in _pools(shapes)]
    sizes = [BlockSize(own[0].shape[1], sum(each.size * each.dtype.itemsize for each in own)) for own in blocks]
    if room < (least := 2 * sum(size.bytes for size in sizes)):
        raise InvalidArgumentError(f"hicache_size leaves a replica {gigabytes(room)}, but it needs {gigabytes(least)}.")
    model = shapes.structure.unflatten(shapes.weights)[0]
    weights = sum(_weights_for_a_token(layer) for layer in model.layers)
    attending = sum(spec.window is None for spec in jax.tree.leaves(model.cache_specs) if isinstance(spec, PagedSpec))
    rate = _CPU_FLOPS if shapes.layout.devices[0].platform == "cpu" else _ACCELERATOR_FLOPS
    return HostCache(int(room), sizes, (2 * weights / rate, 4 * model.config.hidden_size * attending / rate))


def _weights_for_a_token(layer: Any) -> float:
    def used(linear: Linear) -> float:
        size = math.prod((*linear.output_shape, *linear.input_shape))
        if isinstance(linear, StackedLinear):
            return size / linear.output_shape[0] * (layer.mlp.experts_per_token + linear.shared)
        return size

    return sum(used(node) for _, node in nnx.iter_graph(layer) if isinstance(node, Linear) and node.role)
