"""Paged attention on each device's own group and heads. Nothing here communicates."""

from typing import Any

from jaxtyping import Array, Float

from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.store import Norm, Rotation
from jaxserve.sharding.mesh import Layout, for_one_group


def store_and_attend(
    layout: Layout,
    ops: Ops,
    qkv: Float[Array, "groups tokens kv_heads group+2 dim"],
    rotation: Rotation,
    pool: Float[Array, "groups*pages page_size kv_heads 2 dim"],
    batch: PagedBatch,
    scales: Float[Array, "2"] | None,
    sinks: Float[Array, "kv_heads group"] | None,
    norms: tuple[Norm, Norm] | None,
    *,
    interleaved: bool,
    stores: bool,
    **options: Any,
) -> tuple[Array, Array | None]:
    """Rotates, writes the step's keys and values into the pool, and attends. Returns the result and the new pool.

    Unless it `stores`, `qkv` holds only queries, another layer has filled the pool, and there is no new one.
    """

    def on_device(
        qkv: Array, pool: Array, step: Any, scales: Any, sinks: Any, norms: Any
    ) -> tuple[Array, Array | None]:
        qkv, (rotation, batch) = for_one_group(qkv, step)
        if stores:
            q, pool = ops["store_heads"](
                qkv, rotation, pool, batch, scales=scales, norms=norms, interleaved=interleaved
            )
        else:
            q = rotation.of(qkv, interleaved)
        # An FP8 pool's scale for the keys moves onto the queries, and that for the values onto the result.
        q = q if scales is None else (q * scales[0]).astype(q.dtype)
        mixed = ops["paged_attention"](q, pool, batch, sinks=sinks, **options)
        return (mixed if scales is None else (mixed * scales[1]).astype(q.dtype))[None], pool if stores else None

    by_heads = ("groups", None, "heads")
    run = layout.map(on_device, (by_heads, by_heads, ("groups",), (), ("heads",), ()), by_heads)
    return run(qkv, pool, (rotation, batch), scales, sinks, norms)
