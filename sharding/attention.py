"""Paged attention on each device's own group and heads. Nothing here communicates."""

from typing import Any

from jaxtyping import Array, Float

from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.store import Rotation
from jaxserve.sharding.mesh import Layout, for_one_group


def store_and_attend(
    layout: Layout,
    ops: Ops,
    qkv: Float[Array, "groups tokens kv_heads group+2 dim"],
    rotation: Rotation,
    pool: Float[Array, "groups*pages page_size kv_heads 2 dim"],
    batch: PagedBatch,
    scales: Float[Array, "2"] | None,
    *,
    interleaved: bool,
    **options: Any,
) -> tuple[Array, Array]:
    """Rotates, writes the step's keys and values into the pool, and attends. Returns the result and the pool."""

    def on_device(qkv: Array, pool: Array, step: tuple[Rotation, PagedBatch], scales: Any) -> tuple[Array, Array]:
        qkv, (rotation, batch) = for_one_group(qkv, step)
        q, pool = ops["store_heads"](qkv, rotation, pool, batch, scales=scales, interleaved=interleaved)
        # An FP8 pool's scale for the keys moves onto the queries, and that for the values onto the result.
        mixed = ops["paged_attention"](q if scales is None else (q * scales[0]).astype(q.dtype), pool, batch, **options)
        return (mixed if scales is None else (mixed * scales[1]).astype(q.dtype))[None], pool

    by_heads = ("groups", None, "heads")
    return layout.map(on_device, (by_heads, by_heads, ("groups",), ()), by_heads)(qkv, pool, (rotation, batch), scales)
