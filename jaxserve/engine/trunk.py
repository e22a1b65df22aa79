"""The first program of a step: from one buffer of integers to the hidden state of each row's last token.

Each running request has a *slot* on the device with its page table, length and last sampled token. A decode row names
only its slot, so a step can be dispatched before the host has read the one before. Every array but the pools
has a leading axis of data-parallel groups.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxserve.engine.drafters import Drafter
from jaxserve.engine.extras import Extras
from jaxserve.engine.limits import Limits
from jaxserve.engine.sampling import SETTINGS_WIDTH
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import SPARE_PAGE, PagedBatch, spread
from jaxserve.models.layers.context import CacheSpec, Context, LayerCache
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.edits import NO_EDITS
from jaxserve.sharding.mesh import Layout

FROM_SLOT = -1
"""As a row's start: go on from the slot's length, with its last token and drafts. As its next id: the sampled one."""
PAGE_BLOCK = 2048
"""Page updates that `assign_pages` takes at once, when it runs as a program of its own."""
ROW_WIDTH = 5 + SETTINGS_WIDTH


class Buffer[A: (np.ndarray, Array)](NamedTuple):
    """Views into one group's upload. All zeros is a valid step, of padding alone: slot 0 is spare, as page 0 is."""

    ids: A
    """A negative one, inverted, is a row of the bank of images."""
    rows: A
    """The fields of `Rows`."""
    page_updates: A
    """Kind, slot, index, page."""


class Rows(NamedTuple):
    slots: Array
    counts: Array
    starts: Array
    rope_lengths: Array
    next_ids: Array
    """The token after the row's last."""
    settings: Array

    @classmethod
    def of(cls, rows: Int[Array, "rows width"]) -> "Rows":
        return cls._make((*rows[:, :5].T, rows[:, 5:]))

    def controls(self, positions: Array, decodes: Array) -> Array:
        """What `sampling.Controls` unpacks."""
        return jnp.column_stack((self.slots, positions, decodes, self.settings))


def buffer_sizes(limits: Limits, tokens: int) -> tuple[int, int, int]:
    rows = min(tokens, limits.max_running)
    # At least two page updates: XLA rewrites a single one in a way that copies the whole table.
    updates = max(len(limits.kinds) * min(tokens, rows + tokens // limits.page_size), 2)
    return tokens, rows * ROW_WIDTH, 4 * updates


def split_buffer[A: (np.ndarray, Array)](buffer: A, limits: Limits, tokens: int) -> Buffer[A]:
    end = tokens + buffer_sizes(limits, tokens)[1]
    return Buffer(buffer[:tokens], buffer[tokens:end].reshape(-1, ROW_WIDTH), buffer[end:].reshape(-1, 4))


class State(NamedTuple):
    """What the trunk updates in place."""

    pools: list[Array]
    page_table: Int[Array, "groups kinds slots max_pages"]
    lengths: Int[Array, "groups slots"]
    images: Float[Array, "image_slots image_tokens hidden"] | None


class Seen(NamedTuple):
    """For the drafter: the step as it ran, with nothing left to the slots but the next ids."""

    ids: Int[Array, "groups tokens"]
    rows: Int[Array, "groups rows width"]
    features: Float[Array, "groups tokens features"]


class TrunkOutput(NamedTuple):
    hidden: Float[Array, "groups tokens hidden"]
    last_hidden: Float[Array, "groups max_rows hidden"]
    controls: Int[Array, "groups max_rows width"]
    """What `sampling.Controls` unpacks. Both are padded to one size, so that the head does not vary with the trunk."""
    experts: Int[Array, "groups tokens layers top_k"] | None
    """-1 in dense layers. It stays on the device unless a request asks for it."""
    seen: Seen | None
    states: list[Float[Array, "groups tokens hidden"]] | None


class Placed(NamedTuple):
    """Where a step's tokens lie in their requests and in the pools."""

    positions: Array
    rope_lengths: Array
    present: Array
    batches: Sequence[PagedBatch]
    """One for each kind of pool."""

    def context(self, ops: Ops, layout: Layout) -> Context:
        return Context(self.positions, self.rope_lengths, self.present, ops=ops, layout=layout)

    def caches(self, pools: Sequence[Array], specs: Sequence[CacheSpec], limits: Limits) -> list[LayerCache]:
        batches = {kind.window: batch for kind, batch in zip(limits.kinds, self.batches, strict=True)}
        return [LayerCache(pool, batches[spec.window]) for pool, spec in zip(pools, specs, strict=True)]


def assign_pages(page_table: Int[Array, "kinds slots max_pages"], updates: Int[Array, "updates 4"]) -> Array:
    return page_table.at[updates[:, 0], updates[:, 1], updates[:, 2]].set(updates[:, 3])


def run_trunk(
    model: Decoder,
    state: State,
    last_tokens: Array,
    drafts: Array | None,
    buffer: Array,
    extras: Extras | None,
    *,
    returns_states: bool,
    drafter: Drafter | None,
    tokens: int,
    limits: Limits,
    ops: Ops,
    layout: Layout,
) -> tuple[State, TrunkOutput]:
    unpack = functools.partial(_unpack, tokens=tokens, limits=limits)
    step = layout.each_group(unpack)(buffer, state.page_table, state.lengths, last_tokens, drafts)
    x = model.embed(step.ids)
    if state.images is not None:
        x = jnp.where(
            step.ids[..., None] < 0, state.images[jnp.divmod(jnp.maximum(~step.ids, 0), limits.image_tokens)], x
        )
    ctx, edits = step.placed.context(ops, layout), NO_EDITS
    if extras is not None:
        edits, lora_slots = extras.edits(layout, step.row, step.slots, ctx.positions)
        ctx = dataclasses.replace(ctx, lora_slots=lora_slots)
        if extras.embeds is not None:
            x = jnp.where(step.ids[..., None] == model.config.vocab_size, extras.embeds.astype(x.dtype), x)
    hidden, outputs = model(x, ctx, step.placed.caches(state.pools, model.cache_specs, limits), edits)
    pools: list[Any] = [output.pool for output in outputs]

    def padded(rows: Array) -> Array:
        return jnp.pad(rows, ((0, 0), (0, limits.row_buckets[-1] - rows.shape[1]), (0, 0)))

    last_hidden = layout.each_group(take_rows)(hidden, step.last_index)
    seen = None if drafter is None else Seen(step.ids, step.rows, drafter.features(hidden, outputs))
    return State(pools, step.page_table, step.lengths, state.images), TrunkOutput(
        hidden,
        padded(last_hidden),
        padded(step.controls),
        model.routed_experts(outputs),
        seen,
        model.hidden_states(hidden, outputs) if returns_states else None,
    )


def embed_rows(hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows hidden"]:
    wide = hidden.astype(jnp.float32)
    return wide / jnp.maximum(jnp.linalg.norm(wide, axis=-1, keepdims=True), 1e-12)


def set_row(tables: Any, slot: Array, row: Any) -> Any:
    return jax.tree.map(lambda table, values: table.at[slot].set(values), tables, row)


def take_rows(hidden: Float[Array, "tokens hidden"], index: Int[Array, " rows"]) -> Float[Array, "rows hidden"]:
    return hidden[index]


def place(page_table: Array, rows: Rows, ahead: Array | None, tokens: int, limits: Limits) -> Placed:
    """For one group. `ahead` is how far each token sees past itself."""
    row, index = spread(rows.counts, tokens)
    present = index < rows.counts[row]
    positions = jnp.where(present, rows.starts[row] + index, 0)
    table, last_visible = page_table.reshape(-1, limits.table_width), None if ahead is None else positions + ahead
    batches = []
    for kind in range(len(limits.kinds)):
        table_rows = kind * page_table.shape[1] + rows.slots
        pages = jnp.where(present, table[table_rows[row], positions // limits.page_size], SPARE_PAGE)
        addresses = pages * limits.page_size + positions % limits.page_size
        batches.append(PagedBatch(rows.counts, rows.starts + rows.counts, table_rows, table, addresses, last_visible))
    return Placed(positions, jnp.maximum(rows.rope_lengths[row], positions + 1), present, batches)


class _Unpacked(NamedTuple):
    ids: Array
    row: Array
    slots: Array
    """Both for each token."""
    rows: Array
    placed: Placed
    last_index: Array
    controls: Array
    page_table: Array
    lengths: Array


def _unpack(
    buffer: Array,
    page_table: Array,
    lengths: Array,
    last_tokens: Array,
    drafts: Array | None,
    *,
    tokens: int,
    limits: Limits,
) -> _Unpacked:
    """One group's step, from the upload and the slots."""
    ids, packed, page_updates = split_buffer(buffer, limits, tokens)
    page_table, rows = assign_pages(page_table, page_updates), Rows.of(packed)
    decodes = rows.starts == FROM_SLOT
    rows = rows._replace(starts=jnp.where(decodes, lengths[rows.slots], rows.starts))
    ends, last_index = rows.starts + rows.counts, jnp.maximum(jnp.cumsum(rows.counts) - 1, 0)
    ahead = jnp.where(ids < 0, limits.image_tokens - 1 - ~ids % limits.image_tokens, 0) if limits.image_tokens else None
    row, index = spread(rows.counts, tokens)
    own, controls = last_tokens[rows.slots[row]], rows.controls(ends, decodes.astype(jnp.int32))
    if drafts is not None:
        own = jnp.where(index > 0, drafts[rows.slots[row], jnp.clip(index - 1, 0, limits.drafts - 1)], own)
        last_index, controls = _every_draft(rows, decodes, last_index, min(tokens, limits.row_buckets[-1]))
    return _Unpacked(
        ids=jnp.where(decodes[row], own, ids),
        row=row,
        slots=rows.slots[row],
        rows=jnp.column_stack(rows),
        placed=place(page_table, rows, ahead, tokens, limits),
        last_index=last_index,
        controls=controls,
        page_table=page_table,
        lengths=lengths.at[rows.slots].set(ends),
    )


def _every_draft(rows: Rows, decodes: Array, last_index: Array, size: int) -> tuple[Array, Array]:
    """The head's tokens and controls, where a decode row is sampled after each of its tokens and not only the last."""
    sampled = jnp.where(decodes, rows.counts, jnp.minimum(rows.counts, 1))
    row, index = spread(sampled, size)
    back, own = sampled[row] - 1 - index, Rows(*(column[row] for column in rows))
    controls = own.controls(own.starts + own.counts - back, decodes[row] * (index + 1))
    return jnp.where(back >= 0, last_index[row] - back, 0), jnp.where(back[:, None] >= 0, controls, 0)
