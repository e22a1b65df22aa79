"""The programs that turn a step into a round of drafting and verifying. None of them waits for the host.

`PROPOSE` leaves each row's drafts in its slot. The trunk runs them after the row's last token, and the head samples the
target at every one of those positions as it would without drafts. `ACCEPT` keeps the samples as far as the drafts
agreed, and sets the slot's length, which is all that a rollback takes. `REMEMBER` then brings the drafter up to date;
it runs in every step, so drafting can pause and resume.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxserve.engine.speculation.drafter import Chain
from jaxserve.engine.step import sampling, trunk
from jaxserve.engine.step.program import EVERYWHERE, Program, TraceContext, row_buckets, token_buckets
from jaxserve.engine.step.sampling import Controls
from jaxserve.engine.step.state import DeviceState
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheArrays, CacheViews

REJECTED = -2
"""In place of a token that was sampled after a wrong draft."""


def _propose(
    context: TraceContext, state: DeviceState, rows: Int[Array, "groups rows width"]
) -> tuple[DeviceState, None]:
    """`rows` are the upload's, for the requests that draft. Their pages are in the table already."""
    each_group, steps = context.layout.each_group, context.limits.drafts
    of_rows = each_group(trunk.take_rows)
    own = rows[..., 0]
    lengths = of_rows(state.lengths, own)

    def place(ahead: int, pools: Sequence[CacheArrays]) -> tuple[Context, list[CacheViews]]:
        def one_token_each(page_table: Array, rows: Array, lengths: Array) -> trunk.Placed:
            row = trunk.RowColumns.of(rows)
            # A row with fewer drafts than steps has no pages further on, and writes its last position again.
            starts = lengths + jnp.clip(row.counts - 2, 0, ahead)
            row = row._replace(counts=jnp.minimum(row.counts, 1), starts=starts)
            placed = trunk.place(page_table, row, None, len(rows), context.limits)
            return placed._replace(rope_positions=placed.positions + row.rope_shifts)

        return _in_pools(context, each_group(one_token_each)(state.page_table, rows, lengths), pools)

    def choose(step: int, logits: Array, ids: Array) -> Array:
        def as_the_target_would(logits: Array, ids: Array, rows: Array, lengths: Array) -> Array:
            packed = trunk.RowColumns.of(rows).controls(lengths + step + 1, jnp.zeros_like(lengths))
            return sampling.guess(logits, ids, packed, context.model.config.vocab_size)

        return each_group(as_the_target_would)(logits, jnp.broadcast_to(ids, (len(rows), len(ids))), rows, lengths)

    chain = Chain(steps, of_rows(state.last_tokens, own), of_rows(state.drafter_states, own), place, choose)
    pools, proposed = context.drafter.propose(context.model, state.drafter_pools, chain)
    drafts = state.drafts._replace(proposed=each_group(_set_rows)(state.drafts.proposed, own, proposed))
    return state._replace(drafter_pools=pools, drafts=drafts), None


PROPOSE = Program(
    name="propose",
    function=_propose,
    inputs=lambda shapes, rows, _: (shapes.array(rows, trunk.ROW_WIDTH),),
    sizes=lambda shapes: shapes.limits.drafting_buckets if shapes.limits.drafts else (),
    reads=("page_table", "lengths", "last_tokens", "drafter_states"),
    updates=("drafter_pools", "drafts"),
    weights="outer",
    pinned=False,
)


def _accept(state: DeviceState, tokens: Int[Array, " rows"], packed: Array) -> tuple[DeviceState, Int[Array, " rows"]]:
    """For one group. A request's rows of the head are neighbours, one for each position that it ran."""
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
    function=lambda context, *arguments: context.layout.each_group(_accept)(*arguments),
    inputs=lambda shapes, rows, _: (sampling.RECYCLED_TOKENS.types(shapes, rows), sampling.controls_type(shapes)),
    sizes=lambda shapes: row_buckets(shapes) if shapes.limits.drafts else (),
    updates=("lengths", "last_tokens", "drafts"),
    result=EVERYWHERE,
    recycles=sampling.RECYCLED_TOKENS,
    overwrites_input=True,
)


def _remember(context: TraceContext, state: DeviceState, step: trunk.DrafterInput) -> tuple[DeviceState, None]:
    """Runs the drafter over the step's tokens. What it stores for rejected ones is overwritten in a later round."""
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
    ctx, caches = _in_pools(context, placed._replace(rope_positions=step.rope_positions), state.drafter_pools)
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
    context: TraceContext, placed: trunk.Placed, pools: Sequence[CacheArrays]
) -> tuple[Context, list[CacheViews]]:
    caches = placed.caches(pools, context.drafter.cache_specs, context.limits)
    return placed.context(context.ops, context.layout), caches


def _set_rows(array: Array, index: Array, values: Array) -> Array:
    return array.at[index].set(values)
