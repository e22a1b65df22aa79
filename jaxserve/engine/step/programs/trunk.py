"""The first program of a step: from one upload of integers to the hidden state of each row's last token.

The ids, the rows, their sampling settings and the changes to the page table all go up in that one array.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxserve.engine.limits import Limits
from jaxserve.engine.step.programs.program import (
    BY_GROUP,
    EVERYWHERE,
    Program,
    Recycled,
    TraceContext,
    on_each_group,
    row_buckets,
    token_buckets,
)
from jaxserve.engine.step.programs.sampling import SETTINGS_WIDTH, controls_type
from jaxserve.engine.step.programs.state import DeviceState, Drafts, Shapes
from jaxserve.engine.step.programs.variants import VariantArrays
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import SPARE_PAGE, PagedBatch, spread
from jaxserve.kernels.states import EMPTY, MOST_SAVES, SPARE_STATE, StateBatch
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import (
    CacheArrays,
    CacheSpecs,
    CacheViews,
    PagedSpec,
    PagedView,
    StateSpec,
    StateView,
)
from jaxserve.models.layers.edits import NO_EDITS
from jaxserve.models.layers.image_encoder import with_images
from jaxserve.models.sites import FINAL, Records
from jaxserve.sharding.mesh import Layout

FROM_SLOT = -1
"""As a row's start: go on from the slot's length, with its last token and drafts. As its next id: the sampled one."""
PAGE_BLOCK = 2048
"""Page updates that `assign_pages` takes at once, when it runs as a program of its own."""
ROW_HEAD = 6
ROW_WIDTH = ROW_HEAD + SETTINGS_WIDTH
MOVES_WIDTH = 1 + 2 * MOST_SAVES


class Upload[A: (np.ndarray, Array)](NamedTuple):
    """Views into one group's upload. All zeros is a valid step, of padding alone: slot 0 is spare, as page 0 is."""

    ids: A
    """A negative one, inverted, is a row of the bank of images."""
    rows: A
    """The fields of `RowColumns`."""
    page_updates: A
    """Kind, slot, index, page."""
    moves: A
    """For each row of a model with recurrent layers: the snapshot to restore, then a length and a snapshot for each
    one to save. 0 is none."""
    offsets: A
    """For each token of a model that reads images: how far it sees past itself, or its three rope positions less its
    index. A model that needs neither has no columns."""


class RowColumns(NamedTuple):
    """A group's rows on the device, with an entry for each."""

    slots: Array
    counts: Array
    starts: Array
    rope_lengths: Array
    rope_shifts: Array
    """The rope position of a token after the last image, less its index."""
    next_ids: Array
    """The token after the row's last."""
    settings: Array

    @classmethod
    def of(cls, rows: Int[Array, "rows width"]) -> "RowColumns":
        return cls._make((*rows[:, :ROW_HEAD].T, rows[:, ROW_HEAD:]))

    def controls(self, positions: Array, decodes: Array) -> Array:
        """What `sampling.Controls` unpacks."""
        return jnp.column_stack((self.slots, positions, decodes, self.settings))


def upload_sizes(limits: Limits, tokens: int) -> tuple[int, ...]:
    rows = min(tokens, limits.max_running)
    # At least two page updates: XLA rewrites a single one in a way that copies the whole table.
    updates = max(len(limits.kinds) * min(tokens, rows + tokens // limits.page_size), 2)
    moves = 0 if limits.snapshots is None else rows * MOVES_WIDTH
    offsets = 0 if limits.images is None else 3 if limits.images.on_grid else limits.images.whole
    return tokens, rows * ROW_WIDTH, 4 * updates, moves, tokens * offsets


def split_upload[A: (np.ndarray, Array)](upload: A, limits: Limits, tokens: int) -> Upload[A]:
    _, rows, updates, moves, _ = itertools.accumulate(upload_sizes(limits, tokens))
    parts = (upload[tokens:rows].reshape(-1, ROW_WIDTH), upload[rows:updates].reshape(-1, 4))
    return Upload(
        upload[:tokens], *parts, upload[updates:moves].reshape(-1, MOVES_WIDTH), upload[moves:].reshape(tokens, -1)
    )


class DrafterInput(NamedTuple):
    """The step's rows, with each decode row's start and tokens filled in from its slot, and what the target saw."""

    ids: Int[Array, "groups tokens"]
    rows: Int[Array, "groups rows width"]
    features: Float[Array, "groups tokens features"]
    rope_positions: Int[Array, "groups tokens 3"] | None

    @classmethod
    def types(cls, shapes: Shapes, tokens: int) -> "DrafterInput | None":
        if shapes.feature_size is None:
            return None
        rows = shapes.array(min(tokens, shapes.limits.max_running), ROW_WIDTH)
        features, images = shapes.array(tokens, shapes.feature_size, dtype=shapes.dtype), shapes.limits.images
        return cls(shapes.array(tokens), rows, features, shapes.array(tokens, 3) if images and images.on_grid else None)


class TrunkOutput(NamedTuple):
    hidden: Float[Array, "groups tokens hidden"]
    last_hidden: Float[Array, "groups max_rows hidden"]
    controls: Int[Array, "groups max_rows width"]
    """What `sampling.Controls` unpacks. Both are padded to one size, so that the head does not vary with the trunk."""
    experts: Int[Array, "groups tokens layers top_k"] | None
    """-1 in dense layers. It stays on the device unless a request asks for it."""
    for_drafter: DrafterInput | None
    states: list[Float[Array, "groups tokens hidden"]] | None
    records: Records | None


class Placed(NamedTuple):
    """Where a step's tokens lie in their requests and in the pools."""

    positions: Array
    rope_lengths: Array
    present: Array
    batches: Sequence[PagedBatch]
    """One for each kind of pool."""
    states: StateBatch | None = None
    rope_positions: Array | None = None

    def context(self, ops: Ops, layout: Layout) -> Context:
        return Context(
            self.positions, self.rope_lengths, self.present, None, self.rope_positions, ops=ops, layout=layout
        )

    def caches(self, pools: Sequence[CacheArrays], specs: Sequence[CacheSpecs], limits: Limits) -> list[CacheViews]:
        batches = {kind.window: batch for kind, batch in zip(limits.kinds, self.batches, strict=True)}

        def view(spec: PagedSpec | StateSpec, pool: Array) -> PagedView | StateView:
            if isinstance(spec, PagedSpec):
                return PagedView(pool, batches[spec.window])
            assert self.states is not None, "A draft cannot have recurrent layers."
            return StateView(pool, self.states)

        return jax.tree.map(view, list(specs), list(pools))


def assign_pages(page_table: Int[Array, "kinds slots max_pages"], updates: Int[Array, "updates 4"]) -> Array:
    return page_table.at[updates[:, 0], updates[:, 1], updates[:, 2]].set(updates[:, 3])


def _assign_pages(context: TraceContext, state: DeviceState, updates: Array) -> tuple[DeviceState, None]:
    return state._replace(page_table=context.layout.each_group(assign_pages)(state.page_table, updates)), None


ASSIGN_PAGES = Program(
    name="assign_pages",
    function=_assign_pages,
    inputs=lambda shapes, size, _: (shapes.array(size, 4),),
    sizes=lambda _: (PAGE_BLOCK,),
    updates=("page_table",),
)


def _trunk(
    context: TraceContext, state: DeviceState, upload: Array, arrays: VariantArrays | None
) -> tuple[DeviceState, TrunkOutput]:
    tokens, variant, limits, ops, layout, model, drafter = context
    unpack = functools.partial(_unpack, tokens=tokens, limits=limits)
    step = layout.each_group(unpack)(upload, state.page_table, state.lengths, state.last_tokens, state.drafts)
    x, added = model.embed(step.ids), list[Array]()
    ctx, edits = step.placed.context(ops, layout), NO_EDITS
    if arrays is not None:
        edits, lora_slots = arrays.edits(context, step.row, step.slots, ctx.positions)
        model, x = arrays.with_own_weights(context, step.ids, x, lora_slots)
        if variant.slots_in_use:
            bank, lora_slots = arrays.without_idle_slots(variant.slots_in_use, lora_slots, limits.lora_slots)
            edits = edits._replace(lora=bank)
        ctx = dataclasses.replace(ctx, lora_slots=lora_slots)
        if arrays.embeds is not None:
            x = jnp.where(step.ids[..., None] == model.config.vocab_size, arrays.embeds.astype(x.dtype), x)
    if state.images is not None:
        x, added = with_images(x, step.ids < 0, state.images[jnp.maximum(~step.ids, 0)])
    caches = step.placed.caches(state.pools, model.cache_specs, limits)
    output = model(x, ctx, caches, edits._replace(added=added), step.ids)

    edits.taps.at(FINAL, output.hidden, records := output.records())

    def padded(rows: Array) -> Array:
        return jnp.pad(rows, ((0, 0), (0, limits.row_buckets[-1] - rows.shape[1]), (0, 0)))

    last_hidden = layout.each_group(take_rows)(output.hidden, step.last_index)
    for_drafter = None
    if drafter is not None:
        ids = step.ids
        if model.vision is not None:  # A drafter reads an image as its placeholders, or as any id that has a row.
            ids = jnp.where(ids < 0, min(model.vision.placeholder, model.config.vocab_size - 1), ids)
        for_drafter = DrafterInput(ids, step.rows, drafter.features(output), ctx.rope_positions)
    return state._replace(pools=output.caches, page_table=step.page_table, lengths=step.lengths), TrunkOutput(
        output.hidden,
        padded(last_hidden),
        padded(step.controls),
        output.routed_experts(),
        for_drafter,
        output.hidden_states() if variant.returns_states else None,
        records or None,
    )


def _experts_type(shapes: Shapes, tokens: int) -> Any:
    top_k = shapes.experts_per_token
    return shapes.array(tokens, shapes.config.num_layers, top_k) if top_k else None


def _output_types(shapes: Shapes, tokens: int) -> TrunkOutput | None:
    if tokens > shapes.max_rows:
        return None
    return TrunkOutput(
        hidden=shapes.hidden(tokens),
        last_hidden=shapes.hidden(shapes.max_rows),
        controls=controls_type(shapes),
        experts=_experts_type(shapes, tokens),
        for_drafter=DrafterInput.types(shapes, tokens),
        states=None,
        records=None,
    )


RECYCLED_OUTPUT = Recycled(_output_types, kept=lambda output: output._replace(states=None, records=None))
TRUNK = Program(
    name="trunk",
    function=_trunk,
    inputs=lambda shapes, tokens, variant: (
        shapes.array(sum(upload_sizes(shapes.limits, tokens))),
        VariantArrays.types(shapes, tokens, variant),
    ),
    sizes=token_buckets,
    reads=("last_tokens", "drafts", "images"),
    updates=("pools", "page_table", "lengths"),
    weights="all",
    result=TrunkOutput._make([BY_GROUP] * 5 + [EVERYWHERE] * 2),
    recycles=RECYCLED_OUTPUT,
)
SHARE_EXPERTS = Program(
    name="share_experts",
    function=lambda _, state, experts: (state, experts),
    inputs=lambda shapes, tokens, _: (_experts_type(shapes, tokens),),
    sizes=lambda shapes: token_buckets(shapes) if shapes.experts_per_token and shapes.layout.groups > 1 else (),
    result=EVERYWHERE,
)


def _embed_rows(context: TraceContext, state: DeviceState, last_hidden: Array) -> tuple[DeviceState, Array]:
    wide = last_hidden[:, : context.size].astype(jnp.float32)
    return state, wide / jnp.maximum(jnp.linalg.norm(wide, axis=-1, keepdims=True), 1e-12)


EMBED_ROWS = Program(
    name="embed_rows",
    function=_embed_rows,
    inputs=lambda shapes, *_: (shapes.hidden(shapes.max_rows),),
    sizes=row_buckets,
    result=EVERYWHERE,
)


def take_rows(hidden: Float[Array, "tokens hidden"], index: Int[Array, " rows"]) -> Float[Array, "rows hidden"]:
    return hidden[index]


TAKE_ROWS = Program(
    name="take_rows",
    function=on_each_group(take_rows),
    inputs=lambda shapes, tokens, _: (shapes.hidden(tokens), shapes.array(shapes.max_rows)),
    sizes=token_buckets,
)


def place(page_table: Array, rows: RowColumns, ahead: Array | None, tokens: int, limits: Limits) -> Placed:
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
    upload: Array,
    page_table: Array,
    lengths: Array,
    last_tokens: Array,
    drafts: Drafts | None,
    *,
    tokens: int,
    limits: Limits,
) -> _Unpacked:
    """One group's step, from the upload and the slots."""
    ids, packed, page_updates, moves, offsets = split_upload(upload, limits, tokens)
    page_table, rows = assign_pages(page_table, page_updates), RowColumns.of(packed)
    decodes = rows.starts == FROM_SLOT
    rows = rows._replace(starts=jnp.where(decodes, lengths[rows.slots], rows.starts))
    ends, last_index = rows.starts + rows.counts, jnp.maximum(jnp.cumsum(rows.counts) - 1, 0)
    row, index = spread(rows.counts, tokens)
    own, controls = last_tokens[rows.slots[row]], rows.controls(ends, decodes.astype(jnp.int32))
    if drafts is not None:
        own = jnp.where(index > 0, drafts.proposed[rows.slots[row], jnp.clip(index - 1, 0, limits.drafts - 1)], own)
        last_index, controls = _every_draft(rows, decodes, last_index, min(tokens, limits.row_buckets[-1]))
    placed = place(page_table, rows, offsets[:, 0] if limits.images and limits.images.whole else None, tokens, limits)
    if limits.images and limits.images.on_grid:
        placed = placed._replace(rope_positions=placed.positions[:, None] + offsets)
    if limits.snapshots is not None:
        placed = placed._replace(states=_state_batch(rows, decodes, moves, drafts, limits))
    return _Unpacked(
        ids=jnp.where(decodes[row], own, ids),
        row=row,
        slots=rows.slots[row],
        rows=jnp.column_stack(rows),
        placed=placed,
        last_index=last_index,
        controls=controls,
        page_table=page_table,
        lengths=lengths.at[rows.slots].set(ends),
    )


def _state_batch(rows: RowColumns, decodes: Array, moves: Array, drafts: Drafts | None, limits: Limits) -> StateBatch:
    """A slot's state stops after a decode row's first token, which is the only one that cannot be rejected."""
    restores, saves, after = moves[:, 0], moves[:, 2::2], moves[:, 1::2] - rows.starts[:, None]
    sources = jnp.where(restores > 0, limits.max_running + restores, rows.slots)
    passes = (saves > 0) & (after > 0) & (after <= rows.counts[:, None])
    accepted = 0 if drafts is None else (drafts.accepted[rows.slots] >= 0).sum(1)
    return StateBatch(
        counts=rows.counts,
        sources=jnp.where(rows.starts == 0, EMPTY, sources),
        replays=jnp.where(decodes, accepted, 0),
        stops=jnp.column_stack((jnp.where(decodes, 1, rows.counts), jnp.where(passes, after, 0))),
        targets=jnp.column_stack((rows.slots, jnp.where(passes, limits.max_running + saves, SPARE_STATE))),
    )


def _every_draft(rows: RowColumns, decodes: Array, last_index: Array, size: int) -> tuple[Array, Array]:
    """The head's tokens and controls, where a decode row is sampled after each of its tokens and not only the last."""
    sampled = jnp.where(decodes, rows.counts, jnp.minimum(rows.counts, 1))
    row, index = spread(sampled, size)
    back, own = sampled[row] - 1 - index, RowColumns(*(column[row] for column in rows))
    controls = own.controls(own.starts + own.counts - back, decodes[row] * (index + 1))
    return jnp.where(back >= 0, last_index[row] - back, 0), jnp.where(back[:, None] >= 0, controls, 0)
