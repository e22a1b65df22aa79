"""The programs that turn a step into a round of drafting and verifying. None of them waits for the host.

`PROPOSE` leaves each row's drafts in its slot. The trunk runs them after the row's last token, and the head samples the
target at every one of those positions as it would without drafts. `ACCEPT` keeps the samples as far as the drafts
agreed, and sets the slot's length, which is all that a rollback takes. `REMEMBER` then brings the drafter's cache up to
date. It runs in every step, so drafting can pause and resume, and it leaves all other work to `PROPOSE`.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxserve.api.options import MAX_DRAFTS
from jaxserve.engine.limits import Limits
from jaxserve.engine.speculation.drafter import Chain
from jaxserve.engine.step.programs import sampling, trunk
from jaxserve.engine.step.programs.program import (
    EVERYWHERE,
    Program,
    Recycled,
    TraceContext,
    row_buckets,
    token_buckets,
)
from jaxserve.engine.step.programs.sampling import Controls
from jaxserve.engine.step.programs.state import DeviceState, Shapes
from jaxserve.kernels.paged import spread
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheArrays, CacheSpecs, CacheViews

REJECTED = -2
"""In place of a token that was sampled after a wrong draft."""


def row_width(limits: Limits) -> int:
    """A row of the upload, and then what its grammar forces: the position of the first token, their number, and them.

    The host does not know how far the round before has come, so they may have to cover that one too.
    """
    return trunk.ROW_WIDTH + 2 + 1 + 2 * limits.drafts


def _propose(
    context: TraceContext, state: DeviceState, given: Int[Array, "groups rows width"], *, depth: int
) -> tuple[DeviceState, Array]:
    """For the requests that have drafts. Their pages are in the table already."""
    each_group, limits = context.layout.each_group, context.limits
    of_rows, (rows, script) = each_group(trunk.take_rows), jnp.split(given, [trunk.ROW_WIDTH], axis=2)
    own = rows[..., 0]
    lengths = of_rows(state.lengths, own)
    index = lengths[..., None] + 1 + jnp.arange(limits.drafts) - script[..., :1]
    forced = jnp.where(index < script[..., 1:2], jnp.take_along_axis(script, 2 + index, 2, mode="clip"), -1)

    def placed_from(first: int, count: int) -> trunk.Placed:
        def in_one_group(page_table: Array, rows: Array, lengths: Array) -> trunk.Placed:
            row = trunk.RowColumns.of(rows)
            # A row with fewer drafts than the depth has no pages further on, and writes its last position again.
            starts = jnp.maximum(lengths + jnp.minimum(first, row.counts - 2), 0)
            row = row._replace(counts=jnp.minimum(row.counts, count), starts=starts)
            owners, index = spread(row.counts, tokens := len(rows) * count)
            to_the_end = jnp.maximum(row.counts[owners] - 1 - index, 0) if count > 1 else None
            placed = trunk.place(page_table, row, to_the_end, tokens, limits)
            return placed._replace(rope_positions=placed.positions + row.rope_shifts[owners])

        return each_group(in_one_group)(state.page_table, rows, lengths)

    def place(first: int, pools: Sequence[CacheArrays], count: int = 1) -> tuple[Context, list[CacheViews]]:
        return _in_pools(context, placed_from(first, count), pools, context.drafter.cache_specs)

    def in_target(layers: Mapping[int, CacheSpecs]) -> tuple[Context, list[CacheViews]]:
        return _in_pools(context, placed_from(-1, 1), [state.pools[n] for n in layers], list(layers.values()))

    def choose(step: Array | int, logits: Array, ids: Array) -> Array:
        def as_the_target_would(logits: Array, ids: Array, rows: Array, positions: Array) -> Array:
            packed = trunk.RowColumns.of(rows).controls(positions, jnp.zeros_like(positions))
            return sampling.guess(logits, ids, packed, context.model.config.vocab_size)

        guessed = each_group(as_the_target_would)(logits, jnp.broadcast_to(ids, logits.shape), rows, lengths + step + 1)
        return jnp.where(forced[..., step] < 0, guessed, forced[..., step])

    pools, proposed = state.drafter_pools, jnp.zeros_like(forced)
    if depth:
        last_tokens, states = of_rows(state.last_tokens, own), of_rows(state.drafter_states, own)
        chain = Chain(depth, rows[..., 1], last_tokens, states, place, in_target, choose)
        pools, guessed = context.drafter.propose(context.model, pools, chain)
        proposed = proposed.at[..., :depth].set(guessed)
    proposed = jnp.where(forced < 0, proposed, forced)
    drafts = state.drafts._replace(proposed=each_group(_set_rows)(state.drafts.proposed, own, proposed))
    return state._replace(drafter_pools=pools, drafts=drafts), proposed


def _propose_sizes(shapes: Shapes, depth: int) -> list[int]:
    """As far as a round of so many requests has room for this depth."""
    limits = shapes.limits
    if not limits.drafts or (depth and depth not in limits.depths):
        return []
    below = (0, *limits.drafting_buckets)
    return [rows for fewer, rows in itertools.pairwise(below) if (fewer + 1) * depth <= limits.step_drafts]


_RECYCLED_DRAFTS = Recycled(lambda shapes, rows: shapes.whole(shapes.layout.groups, rows, shapes.limits.drafts))
PROPOSE = tuple(
    Program(
        name=f"propose_{depth}",
        function=functools.partial(_propose, depth=depth),
        inputs=lambda shapes, rows, _: (shapes.array(rows, row_width(shapes.limits)),),
        sizes=functools.partial(_propose_sizes, depth=depth),
        reads=("pools", "page_table", "lengths", "last_tokens", "drafter_states"),
        updates=("drafter_pools", "drafts"),
        weights="outer",
        result=EVERYWHERE,
        recycles=_RECYCLED_DRAFTS,
        pinned=False,
    )
    for depth in range(MAX_DRAFTS + 1)
)
"""By depth. At 0, the drafts are only what grammars force."""


def _accept(context: TraceContext, state: DeviceState, tokens: Array, controls: Array) -> tuple[DeviceState, Array]:
    own = DeviceState(lengths=state.lengths, last_tokens=state.last_tokens, drafts=state.drafts)
    own, tokens = context.layout.each_group(_accept_in_group)(own, tokens, controls)
    return state._replace(lengths=own.lengths, last_tokens=own.last_tokens, drafts=own.drafts), tokens


def _accept_in_group(state: DeviceState, tokens: Int[Array, " rows"], packed: Array) -> tuple[DeviceState, Array]:
    """A request's rows of the head are neighbours, one for each position that it ran."""
    c = Controls(*(column[:, 0] for column in Controls.unpack(packed, len(tokens))))
    drafts, index = state.drafts.proposed[c.slot], jnp.maximum(c.decodes - 1, 0)
    rows, steps = jnp.arange(len(tokens)), drafts.shape[1]
    wrong = tokens != drafts[rows, jnp.minimum(index, steps - 1)]
    wrong_before = jnp.cumsum(wrong) - wrong
    kept = wrong_before == wrong_before[rows - index]
    goes_on = jnp.append(kept[1:] & (index[1:] > 0), False)
    own = jnp.where(kept & ~goes_on, c.slot, 0)
    accepted = _set_rows(state.drafts.accepted, own, jnp.where(jnp.arange(steps) < index[:, None], drafts, -1))
    return state._replace(
        lengths=_set_rows(state.lengths, own, c.position),
        last_tokens=_set_rows(state.last_tokens, own, jnp.maximum(tokens, 0)),
        drafts=state.drafts._replace(accepted=accepted),
    ), jnp.where(kept, tokens, REJECTED)


ACCEPT = Program(
    name="accept",
    function=_accept,
    inputs=lambda shapes, rows, _: (sampling.RECYCLED_TOKENS.types(shapes, rows), sampling.controls_type(shapes)),
    sizes=lambda shapes: row_buckets(shapes) if shapes.limits.drafts else (),
    updates=("lengths", "last_tokens", "drafts"),
    result=EVERYWHERE,
    recycles=sampling.RECYCLED_TOKENS,
    overwrites_input=True,
)


def _remember(context: TraceContext, state: DeviceState, step: trunk.DrafterInput) -> tuple[DeviceState, None]:
    """What it stores for rejected ones is overwritten in a later round."""
    each_group = context.layout.each_group

    def pair_up(page_table: Array, lengths: Array, last_tokens: Array, ids: Array, rows: Array) -> tuple[Any, ...]:
        """Where the tokens lie, the token after each, and each row's last one that was kept."""
        row = trunk.RowColumns.of(rows)
        kept = jnp.where(row.counts > 0, lengths[row.slots] - row.starts, 0)
        last = jnp.where(kept > 0, jnp.cumsum(row.counts) - row.counts + kept - 1, len(ids))
        after = jnp.where(row.next_ids == trunk.FROM_SLOT, last_tokens[row.slots], row.next_ids)
        next_ids = jnp.roll(ids, -1).at[last].set(after, mode="drop")
        return trunk.place(page_table, row, None, len(ids), context.limits), next_ids, jnp.minimum(last, len(ids) - 1)

    slots = (state.page_table, state.lengths, state.last_tokens)
    placed, next_ids, last = each_group(pair_up)(*slots, step.ids, step.rows)
    next_ids = jnp.minimum(next_ids, context.model.config.vocab_size - 1)  # Given embeddings have no id.
    placed = placed._replace(rope_positions=step.rope_positions)
    ctx, caches = _in_pools(context, placed, state.drafter_pools, context.drafter.cache_specs)
    pools, states = context.drafter.remember(context.model, step.ids, next_ids, step.features, ctx, caches)
    latest = each_group(trunk.take_rows)(states, last)
    return state._replace(
        drafter_pools=pools, drafter_states=each_group(_set_rows)(state.drafter_states, step.rows[..., 0], latest)
    ), None


REMEMBER = Program(
    name="remember",
    function=_remember,
    inputs=lambda shapes, tokens, _: (trunk.DrafterInput.types(shapes, tokens),),
    sizes=lambda shapes: token_buckets(shapes) if shapes.limits.drafts else (),
    reads=("page_table", "lengths", "last_tokens"),
    updates=("drafter_pools", "drafter_states"),
    weights="outer",
    pinned=False,
)


def _in_pools(
    context: TraceContext, placed: trunk.Placed, pools: Sequence[CacheArrays], specs: Sequence[CacheSpecs]
) -> tuple[Context, list[CacheViews]]:
    return placed.context(context.ops, context.layout), placed.caches(pools, specs, context.limits)


def _set_rows(array: Array, index: Array, values: Array) -> Array:
    return array.at[index].set(values)
