"""Absorbed MLA on TMA copies and the tensor cores. See `jaxserve.kernels.latent_attention`.

A block takes one work item of one token, and 64 heads. Their 64 x 512 results do not fit one warpgroup's registers, so
each of the two holds half of the columns. Both compute the scores, which keeps them independent of each other. With
fewer heads the other rows multiply whatever shared memory holds, and are not stored.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxserve.kernels.attention import Partial
from jaxserve.kernels.mosaic import hopper
from jaxserve.kernels.mosaic.hopper import ROWS, iota, per_row, zero_rows
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.triton.splits import merge_splits
from jaxserve.kernels.work_plan import plan_work, result_types

_KEYS, _ROPE, _STAGES = 64, 64, 2


def declines(architecture: str, q_latent: Array, pool: Array) -> str | None:
    _, heads, rank = q_latent.shape
    if (
        heads % (ROWS if heads > ROWS else 8)
        or pool.shape[1] % _KEYS
        or rank not in (128, 256, 512)
        or pool.shape[2] != rank + _ROPE
    ):
        return f"{heads} heads over pages of {pool.shape[1:]} are not whole tiles"
    return hopper.declines(architecture, pool.dtype)


def absorbed_attention(
    q_latent: Array,
    q_rope: Array,
    pool: Array,
    batch: PagedBatch,
    *,
    scale: float,
    prefix_only: bool,
    tile: Mapping[str, int],
) -> Partial:
    tokens, heads, rank = q_latent.shape
    page_size, span = pool.shape[1], rank // 2
    rows = min(heads, ROWS)
    shares = 0 if prefix_only else pl.cdiv(tile["programs"], heads // rows)
    plan = plan_work(batch, tokens, 1, _KEYS, shares, prefix_only=prefix_only)

    def body(*refs: Any) -> None:
        q_latent, q_rope, pool, table, items, out, partial, log_sums, q, q_tail, kv, k_tail = refs[:-4]
        q_ready, q_free, filled, drained = refs[-4:]
        index = jax.lax.axis_index("item")
        first_head = jax.lax.axis_index("heads") * ROWS
        my_heads = pl.ds(first_head, rows)
        token, size, table_row, begin, end, splits = (items[index, column] for column in (0, 1, 3, 4, 5, 6))
        steps = jax.lax.div(jnp.maximum(end - begin, 0) + _KEYS - 1, _KEYS)

        def copy() -> None:
            @pl.when(steps > 0)
            def _() -> None:
                for half in range(2):
                    source = q_latent.at[token, my_heads, pl.ds(half * span, span)]
                    plgpu.copy_gmem_to_smem(source, q.at[half, :rows], q_ready)
                plgpu.copy_gmem_to_smem(q_rope.at[token, my_heads], q_tail.at[:rows], q_ready)

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                stage, key = jax.lax.rem(step, _STAGES), begin + step * _KEYS
                page = table[table_row, jax.lax.div(key, page_size)]
                pl.when(step >= _STAGES)(lambda: plgpu.barrier_wait(drained.at[stage]))
                keys, arrived = pl.ds(jax.lax.rem(key, page_size), _KEYS), filled.at[stage]
                for half in range(2):
                    plgpu.copy_gmem_to_smem(pool.at[page, keys, pl.ds(half * span, span)], kv.at[stage, half], arrived)
                plgpu.copy_gmem_to_smem(pool.at[page, keys, pl.ds(rank, _ROPE)], k_tail.at[stage], arrived)

            hopper.drain(drained, steps, _STAGES)

        def multiply(half: Array) -> None:
            columns = pl.ds(half * span, span)
            pl.when(steps > 0)(lambda: plgpu.barrier_wait(q_ready))

            def one_block(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                top, total, acc = state
                stage, left = jax.lax.rem(step, _STAGES), end - begin - step * _KEYS
                plgpu.barrier_wait(filled.at[stage])

                def score(scores: Any) -> Array:
                    for queries, keys in (*((q.at[h], kv.at[stage, h]) for h in range(2)), (q_tail, k_tail.at[stage])):
                        plgpu.wgmma(scores, queries, keys.transpose((1, 0)))
                    return scores[...]

                scores = pl.run_scoped(score, plgpu.ACC((ROWS, _KEYS), jnp.float32)) * (scale * math.log2(math.e))
                scores = jnp.where(iota((ROWS, _KEYS), 1) < left, scores, -jnp.inf)
                pl.when(left < _KEYS)(lambda: zero_rows(kv.at[stage, half], left))
                new_top = jnp.maximum(top, scores.max(1))
                weights, decay = jnp.exp2(scores - per_row(new_top, _KEYS)), jnp.exp2(top - new_top)
                narrow = weights.astype(kv.dtype)
                acc = pl.run_state(lambda acc: plgpu.wgmma(acc, narrow, kv.at[stage, half]))(
                    plgpu.ACC.init(acc * per_row(decay, span))
                )
                plgpu.barrier_arrive(drained.at[stage])
                return new_top, total * decay + weights.sum(1), acc

            top, total, acc = jax.lax.fori_loop(0, steps, one_block, hopper.empty_softmax(span))
            total = jnp.where(total == 0, 1.0, total)

            # The result leaves through the queries' memory, once neither warpgroup reads them.
            plgpu.barrier_arrive(q_free)
            plgpu.barrier_wait(q_free)
            q.at[half][...] = (acc * per_row(1 / total, span)).astype(out.dtype)
            plgpu.commit_smem()
            result = q.at[half, :rows]
            pl.when(splits == 1)(lambda: plgpu.copy_smem_to_gmem(result, out.at[token, my_heads, columns]))
            pl.when(splits > 1)(lambda: plgpu.copy_smem_to_gmem(result, partial.at[index, 0, my_heads, columns]))

            @pl.when(half == 0)
            def _() -> None:
                place = (index, 0) if shares else (token,)
                log_sums[*place, pl.ds(first_head, ROWS)] = top + jnp.log(total) / math.log(2)

            plgpu.wait_smem_to_gmem(0)

        pl.when(size > 0)(lambda: hopper.specialize(multiply, copy))

    scratch = (
        # Each half is its own array, since a warpgroup cannot slice tiled columns at an offset known only at run time.
        hopper.shared((2, ROWS, span), pool.dtype),
        hopper.shared((ROWS, _ROPE), pool.dtype),
        hopper.shared((_STAGES, 2, _KEYS, span), pool.dtype),
        hopper.shared((_STAGES, _KEYS, _ROPE), pool.dtype),
        plgpu.Barrier(num_arrivals=3),
        plgpu.Barrier(num_arrivals=2),
        plgpu.Barrier(num_arrivals=3, num_barriers=_STAGES),
        plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
    )
    out, partial, log_sums = result_types(q_latent, plan, 1, shares)
    types = (out, partial.update(dtype=out.dtype), log_sums.update(shape=(*log_sums.shape[:-1], max(heads, ROWS))))
    run = hopper.kernel(body, types, scratch, {"item": len(plan.items), "heads": heads // rows})
    result, parts, sums = run(q_latent, q_rope, pool, batch.page_table, plan.items)
    return Partial(merge_splits(plan, parts, sums, result) if shares else result, sums[..., :heads])
