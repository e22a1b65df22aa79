"""Absorbed MLA on TMA copies and the tensor cores. See `jaxserve.kernels.attention.latent`.

A block takes one work item of one token, and 64 heads. Their 64 x 512 results do not fit one warpgroup's registers, so
two hold half of the columns each. The third computes the scores, and hands their weights over through shared memory
while it goes on to the next keys. Whichever is the last to use a part of a stage also refills it. With fewer heads the
other rows multiply whatever shared memory holds, and are not stored.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxserve.kernels.attention.causal import Partial
from jaxserve.kernels.attention.work_plan import plan_work, result_types
from jaxserve.kernels.mosaic import hopper
from jaxserve.kernels.mosaic.hopper import ROWS, iota, per_row, zero_rows
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.triton.splits import merge_splits

_KEYS, _ROPE, _STAGES = 64, 64, 2


class _Memory(NamedTuple):
    """Each half is its own array, since a warpgroup cannot slice tiled columns at an offset known only at run time."""

    q: Any
    q_tail: Any
    kv: Any
    k_tail: Any
    weights: Any
    factors: Any
    """For each head, what to multiply its result so far by."""
    q_ready: Any
    filled: Any
    """For each stage: its two halves, and its tail."""
    handed: Any
    taken: Any
    """These two guard the weights and the factors."""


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

    def body(q_latent: Any, q_rope: Any, pool: Any, table: Any, items: Any, *results: Any) -> None:
        out, partial, log_sums, memory = results
        place, first_head = len(plan.items) - 1 - jax.lax.axis_index("item"), jax.lax.axis_index("heads") * ROWS
        my_heads = pl.ds(first_head, rows)
        token, size, table_row, begin, end, splits, index = (items[place, column] for column in (0, 1, *range(3, 8)))
        steps = jax.lax.div(jnp.maximum(end - begin, 0) + _KEYS - 1, _KEYS)

        def copier(step: Array | int, part: Array | int, columns: Any, target: Any) -> Callable[[], None]:
            """Looks the page up at once, so that the copy need not wait for that."""
            key, stage = begin + step * _KEYS, step % _STAGES
            page = table[table_row, jax.lax.div(jnp.where(step < steps, key, 0), page_size)]
            source = pool.at[page, pl.ds(jax.lax.rem(key, page_size), _KEYS), columns]
            return lambda: pl.when(step < steps)(
                lambda: plgpu.copy_gmem_to_smem(source, target.at[stage], memory.filled.at[3 * stage + part])
            )

        def score() -> None:
            tail_copier = functools.partial(copier, part=2, columns=pl.ds(rank, _ROPE), target=memory.k_tail)
            for half in range(2):
                source = q_latent.at[token, my_heads, pl.ds(half * span, span)]
                plgpu.copy_gmem_to_smem(source, memory.q.at[half, :rows], memory.q_ready)
            plgpu.copy_gmem_to_smem(q_rope.at[token, my_heads], memory.q_tail.at[:rows], memory.q_ready)
            for copy in [tail_copier(step) for step in range(_STAGES)]:
                copy()
            plgpu.barrier_wait(memory.q_ready)

            def one_block(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                top, total = state
                stage, refill = jax.lax.rem(step, _STAGES), tail_copier(step + _STAGES)

                def multiply(scores: Any) -> Array:
                    halves = ((memory.q.at[half], memory.kv.at[half, stage]) for half in range(2))
                    for part in range(3):
                        plgpu.barrier_wait(memory.filled.at[3 * stage + part])
                    for queries, keys in (*halves, (memory.q_tail, memory.k_tail.at[stage])):
                        plgpu.wgmma(scores, queries, keys.transpose((1, 0)))
                    return scores[...]

                scores, gain = pl.run_scoped(multiply, plgpu.ACC((ROWS, _KEYS), jnp.float32)), scale * math.log2(math.e)
                scores = jnp.where(iota((ROWS, _KEYS), 1) < end - begin - step * _KEYS, scores, -jnp.inf)
                new_top = jnp.maximum(top, scores.max(1) * gain)
                weights, decay = jnp.exp2(scores * gain - per_row(new_top, _KEYS)), jnp.exp2(top - new_top)
                pl.when(step > 0)(lambda: plgpu.barrier_wait(memory.taken))
                memory.weights[...], memory.factors[...] = weights.astype(pool.dtype), decay
                plgpu.commit_smem()
                plgpu.barrier_arrive(memory.handed)
                refill()
                return new_top, total * decay + weights.sum(1)

            top, total = jax.lax.fori_loop(0, steps, one_block, hopper.empty_softmax(span)[:2])
            total = jnp.where(total == 0, 1.0, total)
            pl.when(steps > 0)(lambda: plgpu.barrier_wait(memory.taken))
            memory.factors[...] = 1 / total
            plgpu.barrier_arrive(memory.handed)
            log_sums[*((index, 0) if shares else (token,)), pl.ds(first_head, ROWS)] = top + jnp.log(total) / math.log(
                2
            )

        def add_up(half: Array) -> None:
            columns, values = pl.ds(half * span, span), memory.kv.at[half]
            for copy in [copier(step, half, columns, values) for step in range(_STAGES)]:
                copy()

            def rescaled(acc: Array) -> Array:
                plgpu.barrier_wait(memory.handed)
                factors = plgpu.load(memory.factors, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
                return acc * per_row(factors, span)

            def one_block(step: Array, acc: Array) -> Array:
                stage, left = jax.lax.rem(step, _STAGES), end - begin - step * _KEYS
                refill = copier(step + _STAGES, half, columns, values)
                plgpu.barrier_wait(memory.filled.at[3 * stage + half])
                acc = rescaled(acc)
                pl.when(left < _KEYS)(lambda: zero_rows(values.at[stage], left))
                acc = hopper.add_product(acc, memory.weights, values.at[stage])
                plgpu.barrier_arrive(memory.taken)
                plgpu.commit_smem()  # Every warp is done with the stage.
                refill()
                return acc

            acc = jax.lax.fori_loop(0, steps, one_block, hopper.empty_softmax(span)[2])
            memory.q.at[half][...] = rescaled(acc).astype(out.dtype)  # The queries are no longer needed.
            plgpu.commit_smem()
            result = memory.q.at[half, :rows]
            pl.when(splits == 1)(lambda: plgpu.copy_smem_to_gmem(result, out.at[token, my_heads, columns]))
            pl.when(splits > 1)(lambda: plgpu.copy_smem_to_gmem(result, partial.at[index, 0, my_heads, columns]))
            plgpu.wait_smem_to_gmem(0)

        group = jax.lax.axis_index("warpgroup")
        pl.when((size > 0) & (group == 2))(score)
        pl.when((size > 0) & (group < 2))(lambda: add_up(group))

    memory = _Memory(
        hopper.shared((2, ROWS, span), pool.dtype),
        hopper.shared((ROWS, _ROPE), pool.dtype),
        hopper.shared((2, _STAGES, _KEYS, span), pool.dtype),
        hopper.shared((_STAGES, _KEYS, _ROPE), pool.dtype),
        hopper.shared((ROWS, _KEYS), pool.dtype),
        plgpu.SMEM((ROWS,), jnp.float32),
        q_ready=plgpu.Barrier(num_arrivals=3),
        filled=plgpu.Barrier(num_barriers=3 * _STAGES),
        handed=plgpu.Barrier(),
        taken=plgpu.Barrier(num_arrivals=2),
    )
    out, partial, log_sums = result_types(q_latent, plan, 1, shares)
    types = (out, partial.update(dtype=out.dtype), log_sums.update(shape=(*log_sums.shape[:-1], max(heads, ROWS))))
    run = hopper.kernel(body, types, (memory,), {"item": len(plan.items), "heads": heads // rows})
    result, parts, sums = run(q_latent, q_rope, pool, batch.page_table, plan.items)
    return Partial(merge_splits(plan, parts, sums, result) if shares else result, sums[..., :heads])
