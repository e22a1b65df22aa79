"""The programs that turn a step into a round of drafting and verifying. None of them waits for the host.

`propose` leaves each row's drafts in its slot. The trunk runs them after the row's last token, and the head samples the
target at every one of those positions as it would without drafts. `accept` keeps the samples as far as the drafts
agreed, and sets the slot's length, which is all that a rollback takes. `remember` then brings the drafter up to date;
it runs in every step, so drafting can pause and resume.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxserve.engine import sampling, trunk
from jaxserve.engine.drafters import Chain, Drafter
from jaxserve.engine.limits import Limits
from jaxserve.engine.sampling import Controls, Guesses
from jaxserve.kernels.ops import Ops
from jaxserve.models.layers.context import Context, LayerCache
from jaxserve.models.layers.decoder import Decoder
from jaxserve.sharding.mesh import Layout

REJECTED = -2
"""In place of a token that was sampled after a wrong draft."""


class Memory(NamedTuple):
    """The drafter's."""

    pools: list[Array]
    states: Float[Array, "groups slots state"]


class Slots(NamedTuple):
    """Where each running request stands."""

    lengths: Int[Array, "groups slots"]
    last_tokens: Int[Array, "groups slots"]
    guesses: Guesses


class Setting(NamedTuple):
    target: Decoder
    drafter: Drafter
    limits: Limits
    ops: Ops
    layout: Layout

    def place(self, placed: trunk.Placed, pools: Sequence[Array]) -> tuple[Context, list[LayerCache]]:
        return placed.context(self.ops, self.layout), placed.caches(pools, self.drafter.cache_specs, self.limits)


def propose(
    setting: Setting, memory: Memory, slots: Slots, page_table: Array, rows: Int[Array, "groups rows width"]
) -> tuple[Memory, Slots]:
    """`rows` are the buffer's, for the requests that draft. Their pages are in the table already."""
    each_group, steps = setting.layout.each_group, setting.limits.drafts
    of_rows = each_group(trunk.take_rows)
    own = rows[..., 0]
    lengths = of_rows(slots.lengths, own)

    def place(ahead: int, pools: Sequence[Array]) -> tuple[Context, list[LayerCache]]:
        def one_token_each(page_table: Array, rows: Array, lengths: Array) -> trunk.Placed:
            row = trunk.Rows.of(rows)
            # A row with fewer drafts than steps has no pages further on, and writes its last position again.
            starts = lengths + jnp.clip(row.counts - 2, 0, ahead)
            row = row._replace(counts=jnp.minimum(row.counts, 1), starts=starts)
            return trunk.place(page_table, row, None, len(rows), setting.limits)

        return setting.place(each_group(one_token_each)(page_table, rows, lengths), pools)

    def choose(step: int, logits: Array, ids: Array) -> Array:
        def as_the_target_would(logits: Array, ids: Array, rows: Array, lengths: Array) -> Array:
            packed = trunk.Rows.of(rows).controls(lengths + step + 1, jnp.zeros_like(lengths))
            return sampling.guess(logits, ids, packed, setting.target.config.vocab_size)

        return each_group(as_the_target_would)(logits, jnp.broadcast_to(ids, (len(rows), len(ids))), rows, lengths)

    chain = Chain(steps, of_rows(slots.last_tokens, own), of_rows(memory.states, own), place, choose)
    pools, drafts = setting.drafter.propose(setting.target, memory.pools, chain)
    drafts = each_group(_set_rows)(slots.guesses.drafts, own, drafts)
    return Memory(pools, memory.states), slots._replace(guesses=slots.guesses._replace(drafts=drafts))


def accept(slots: Slots, tokens: Int[Array, " rows"], packed: Array) -> tuple[Slots, Int[Array, " rows"]]:
    """For one group. A request's rows of the head are neighbours, one for each position that it ran."""
    c = Controls(*(column[:, 0] for column in Controls.unpack(packed, len(tokens))))
    drafts, index = slots.guesses.drafts[c.slot], jnp.maximum(c.decodes - 1, 0)
    rows, steps = jnp.arange(len(tokens)), drafts.shape[1]
    wrong = tokens != drafts[rows, jnp.minimum(index, steps - 1)]
    wrong_before = jnp.cumsum(wrong) - wrong
    kept = wrong_before == wrong_before[rows - index]
    goes_on = jnp.append(kept[1:] & (index[1:] > 0), False)
    own = jnp.where(kept & ~goes_on, c.slot, 0)
    accepted = _set_rows(slots.guesses.accepted, own, jnp.where(jnp.arange(steps) < index[:, None], drafts, -1))
    return Slots(
        _set_rows(slots.lengths, own, c.position),
        _set_rows(slots.last_tokens, own, jnp.maximum(tokens, 0)),
        slots.guesses._replace(accepted=accepted),
    ), jnp.where(kept, tokens, REJECTED)


def remember(setting: Setting, memory: Memory, slots: Slots, page_table: Array, seen: trunk.Seen) -> Memory:
    """Runs the drafter over the step's tokens. What it stores for rejected ones is overwritten in a later round."""
    each_group = setting.layout.each_group

    def pair_up(page_table: Array, ids: Array, rows: Array, slots: Slots) -> tuple[trunk.Placed, Array, Array]:
        row = trunk.Rows.of(rows)
        kept = jnp.where(row.counts > 0, slots.lengths[row.slots] - row.starts, 0)
        last = jnp.where(kept > 0, jnp.cumsum(row.counts) - row.counts + kept - 1, len(ids))
        after = jnp.where(row.next_ids == trunk.FROM_SLOT, slots.last_tokens[row.slots], row.next_ids)
        next_ids = jnp.roll(ids, -1).at[last].set(after, mode="drop")
        return trunk.place(page_table, row, None, len(ids), setting.limits), next_ids, jnp.minimum(last, len(ids) - 1)

    placed, next_ids, last = each_group(pair_up)(page_table, seen.ids, seen.rows, slots)
    next_ids = jnp.minimum(next_ids, setting.target.config.vocab_size - 1)  # Given embeddings have no id.
    step = (seen.ids, next_ids, seen.features, *setting.place(placed, memory.pools))
    pools, states = setting.drafter.remember(setting.target, *step)
    return Memory(
        pools, each_group(_set_rows)(memory.states, seen.rows[..., 0], each_group(trunk.take_rows)(states, last))
    )


def _set_rows(array: Array, index: Array, values: Array) -> Array:
    return array.at[index].set(values)
