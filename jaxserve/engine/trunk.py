"""The first program of a step: from one buffer of integers to the hidden state of each row's last token.

Each running request has a *slot* on the device with its page table, length and last sampled token. A decode row names
only its slot, so a step can be dispatched before the host has read the one before. Every array but the pools
has a leading axis of data-parallel groups.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxserve.engine.limits import Limits
from jaxserve.engine.sampling import SETTINGS_WIDTH
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import SPARE_PAGE, PagedBatch, spread
from jaxserve.kernels.routing import NO_EXPERT
from jaxserve.models.layers.context import Context, LayerCache
from jaxserve.models.layers.decoder import Decoder
from jaxserve.sharding.mesh import Layout

FROM_SLOT = -1
"""As a row's start: go on from the slot's length, with the slot's last token."""
PAGE_BLOCK = 2048
"""Page updates that `assign_pages` takes at once, when it runs as a program of its own."""
_ROW_WIDTH = 4 + SETTINGS_WIDTH


class Buffer[A: (np.ndarray, Array)](NamedTuple):
    """Views into one group's upload. All zeros is a valid step, of padding alone: slot 0 is spare, as page 0 is."""

    ids: A
    """A negative one, inverted, is a row of the bank of images."""
    rows: A
    """Slot, tokens, start, rope length, then the sampling settings."""
    page_updates: A
    """Kind, slot, index, page."""


def buffer_sizes(limits: Limits, tokens: int) -> tuple[int, int, int]:
    rows = min(tokens, limits.max_running)
    # At least two page updates: XLA rewrites a single one in a way that copies the whole table.
    updates = max(len(limits.kinds) * min(tokens, rows + tokens // limits.page_size), 2)
    return tokens, rows * _ROW_WIDTH, 4 * updates


def split_buffer[A: (np.ndarray, Array)](buffer: A, limits: Limits, tokens: int) -> Buffer[A]:
    end = tokens + buffer_sizes(limits, tokens)[1]
    return Buffer(buffer[:tokens], buffer[tokens:end].reshape(-1, _ROW_WIDTH), buffer[end:].reshape(-1, 4))


class State(NamedTuple):
    """What the trunk updates in place."""

    pools: list[Array]
    page_table: Int[Array, "groups kinds slots max_pages"]
    lengths: Int[Array, "groups slots"]
    images: Float[Array, "image_slots image_tokens hidden"] | None


class TrunkOutput(NamedTuple):
    hidden: Float[Array, "groups tokens hidden"]
    last_hidden: Float[Array, "groups max_rows hidden"]
    controls: Int[Array, "groups max_rows width"]
    """What `sampling.Controls` unpacks. Both are padded to one size, so that the head does not vary with the trunk."""
    experts: Int[Array, "groups tokens layers top_k"] | None
    """-1 in dense layers. It stays on the device unless a request asks for it."""


def assign_pages(page_table: Int[Array, "kinds slots max_pages"], updates: Int[Array, "updates 4"]) -> Array:
    return page_table.at[updates[:, 0], updates[:, 1], updates[:, 2]].set(updates[:, 3])


def run_trunk(
    model: Decoder,
    state: State,
    last_tokens: Array,
    buffer: Array,
    *,
    tokens: int,
    limits: Limits,
    ops: Ops,
    layout: Layout,
) -> tuple[State, TrunkOutput]:
    unpack = functools.partial(_unpack, tokens=tokens, limits=limits)
    step = layout.each_group(unpack)(buffer, state.page_table, state.lengths, last_tokens)
    windows = [kind.window for kind in limits.kinds]
    caches = [
        LayerCache(pool, step.batches[windows.index(spec.window)])
        for pool, spec in zip(state.pools, model.cache_specs, strict=True)
    ]
    ctx = Context(step.positions, step.rope_lengths, step.present, ops=ops, layout=layout)
    x = model.embed(step.ids)
    if state.images is not None:
        x = jnp.where(
            step.ids[..., None] < 0, state.images[jnp.divmod(jnp.maximum(~step.ids, 0), limits.image_tokens)], x
        )
    hidden, outputs = model(x, ctx, caches)
    pools: list[Any] = [output.pool for output in outputs]
    experts = None
    if model.experts_per_token:
        dense = jnp.full((*step.ids.shape, model.experts_per_token), NO_EXPERT, jnp.int32)
        experts = jnp.stack([dense if output.experts is None else output.experts for output in outputs], axis=2)

    def padded(rows: Array) -> Array:
        return jnp.pad(rows, ((0, 0), (0, limits.row_buckets[-1] - rows.shape[1]), (0, 0)))

    last_hidden = layout.each_group(take_rows)(hidden, step.last_index)
    return State(pools, step.page_table, step.lengths, state.images), TrunkOutput(
        hidden, padded(last_hidden), padded(step.controls), experts
    )


def embed_rows(hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows hidden"]:
    wide = hidden.astype(jnp.float32)
    return wide / jnp.maximum(jnp.linalg.norm(wide, axis=-1, keepdims=True), 1e-12)


def take_rows(hidden: Float[Array, "tokens hidden"], index: Int[Array, " rows"]) -> Float[Array, "rows hidden"]:
    return hidden[index]


class _Unpacked(NamedTuple):
    ids: Array
    positions: Array
    rope_lengths: Array
    present: Array
    batches: Sequence[PagedBatch]
    last_index: Array
    controls: Array
    page_table: Array
    lengths: Array


def _unpack(
    buffer: Array, page_table: Array, lengths: Array, last_tokens: Array, *, tokens: int, limits: Limits
) -> _Unpacked:
    """One group's positions and addresses, from the upload and the slots."""
    ids, rows, page_updates = split_buffer(buffer, limits, tokens)
    slots, counts, starts, prompt_lengths = (rows[:, column] for column in range(4))
    page_table = assign_pages(page_table, page_updates)
    decodes = starts == FROM_SLOT
    starts = jnp.where(decodes, lengths[slots], starts)
    ends = starts + counts

    row, index = spread(counts, tokens)
    present = index < counts[row]
    positions = jnp.where(present, starts[row] + index, 0)
    table = page_table.reshape(-1, limits.table_width)
    last_visible = None
    if limits.image_tokens:
        last_visible = positions + jnp.where(ids < 0, limits.image_tokens - 1 - ~ids % limits.image_tokens, 0)
    batches = []
    for kind in range(len(limits.kinds)):
        table_rows = kind * len(lengths) + slots
        pages = jnp.where(present, table[table_rows[row], positions // limits.page_size], SPARE_PAGE)
        addresses = pages * limits.page_size + positions % limits.page_size
        batches.append(PagedBatch(counts, ends, table_rows, table, addresses, last_visible))
    return _Unpacked(
        ids=jnp.where(decodes[row], last_tokens[slots[row]], ids),
        positions=positions,
        rope_lengths=jnp.maximum(prompt_lengths[row], positions + 1),
        present=present,
        batches=batches,
        last_index=jnp.maximum(jnp.cumsum(counts) - 1, 0),
        controls=jnp.column_stack((slots, ends, decodes.astype(jnp.int32), rows[:, 4:])),
        page_table=page_table,
        lengths=lengths.at[slots].set(ends),
    )
