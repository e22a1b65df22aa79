"""Paged attention on each device's own group and heads. Nothing here communicates."""

from jaxtyping import Array, Float

from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import PagedBatch, write_pool
from jaxserve.sharding.mesh import Layout, for_one_group


def store_and_attend(
    layout: Layout,
    ops: Ops,
    q: Float[Array, "groups tokens kv_heads group dim"],
    kv: Float[Array, "groups tokens kv_heads 2 dim"],
    pool: Float[Array, "groups*pages page_size kv_heads 2 dim"],
    batch: PagedBatch,
    *,
    scale: float,
    window: int | None,
) -> tuple[Array, Array]:
    """Writes the step's keys and values into the pool, then attends. Returns the result and the pool."""

    def on_device(q: Array, kv: Array, pool: Array, batch: PagedBatch) -> tuple[Array, Array]:
        q, kv, batch = for_one_group(q, kv, batch)
        pool = write_pool(pool, kv, batch)
        return ops["paged_attention"](q, pool, batch, scale=scale, window=window)[None], pool

    by_heads = ("groups", None, "heads")
    return layout.map(on_device, (by_heads, by_heads, by_heads, ("groups",)), by_heads)(q, kv, pool, batch)
