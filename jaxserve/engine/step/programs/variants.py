"""What only some steps need on the device: adapters, steering, hooks, given embeddings and images.

All but the last select a `Variant` of the trunk. Images are encoded into a bank by a program of their own, and a
negative id names a row of that bank, so the trunk is the same with or without them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jaxserve.engine.adapters import Loaded
from jaxserve.engine.hooks import HookCode, step_taps
from jaxserve.engine.step.programs.program import Program, TraceContext, set_slot
from jaxserve.engine.step.programs.state import PLAIN, DeviceState, Shapes, SteeringBank, Variant
from jaxserve.kernels.ops import Ops
from jaxserve.models.layers.decoder import EMBED, HEAD, Decoder, Path
from jaxserve.models.layers.edits import Edits, LayerLora, LowRank
from jaxserve.models.layers.image_encoder import Grids, ImageEncoder
from jaxserve.models.layers.params import parameters
from jaxserve.models.sites import LOGITS

IMAGES_AT_ONCE = 64


class VariantArrays(NamedTuple):
    """What a trunk that is not plain takes besides."""

    rows: Int[Array, "groups rows 3"]
    """Each row's adapter slot or -1, whether it steers, and the number of its hooks or -1."""
    lora: Sequence[LayerLora] | None
    own: Sequence[tuple[Int[Array, ""], list[Array]]]
    """For each of the variant's `own`: the adapter's slot, and those weights."""
    steering: SteeringBank[Array] | None
    embeds: Float[Array, "groups tokens hidden"] | None
    """For the ids that equal the vocabulary's size."""
    hooks: Sequence[dict[str, list[Array]]]
    """The arrays of each of the variant's sets of hooks."""

    @classmethod
    def types(cls, shapes: Shapes, tokens: int, variant: Variant) -> "VariantArrays | None":
        if dataclasses.replace(variant, returns_states=False) == PLAIN:
            return None
        return cls(
            shapes.array(min(tokens, shapes.limits.max_running), 3),
            shapes.adapters(variant.ranks) if variant.ranks else None,
            [(shapes.whole(), list(map(shapes.parameter, paths))) for paths in variant.own],
            shapes.state.steering if variant.steers else None,
            shapes.array(tokens, shapes.config.hidden_size, dtype=jnp.float32) if variant.takes_embeds else None,
            [_hook_types(shapes, code) for code in variant.hooks],
        )

    def edits(self, context: TraceContext, row: Array, slots: Array, positions: Array) -> tuple[Edits, Array]:
        """From each token's row, slot and position. Also returns each token's adapter slot."""
        layout, variant = context.layout, context.variant
        own = layout.each_group(lambda rows, row: rows[row])(self.rows, row)
        edits = Edits(self.lora, taps=step_taps(variant.hooks, self.hooks, own[..., 2], variant.captured))
        if (bank := self.steering) is None:
            return edits, own[..., 0]
        chosen = (own[..., 1] > 0) & layout.each_group(lambda where, *at: where[at])(bank.where, slots, positions)

        def steer(index: int, x: Array) -> Array:
            vectors = layout.each_group(lambda vectors, slots: vectors[slots, index])(bank.vectors, slots)
            return x + jnp.where(chosen[..., None], vectors, 0)

        return edits._replace(steer=steer), own[..., 0]

    def without_idle_slots(self, count: int, slots: Array, total: int) -> tuple[Sequence[LayerLora], Array]:
        """A copy of the `count` slots that the rows name, and each token's place in that."""
        named = (self.rows[..., :1] == jnp.arange(total)).any((0, 1))
        [kept] = jnp.nonzero(named, size=count)
        bank = _by_slot(lambda array, axis: jnp.take(array, kept, axis, mode="clip"), self.lora)
        return bank, jnp.where(slots < 0, -1, jnp.cumsum(named)[slots] - 1)

    def with_own_weights(self, context: TraceContext, ids: Array, x: Array, slots: Array) -> tuple[Decoder, Array]:
        """The model with a row of its norms' weights for each token, and each token's own embedding."""
        model, norms = context.model, dict[Path, Array]()
        base = {path: param.get_value() for path, param in parameters(model)} if self.own else {}
        for paths, (slot, arrays) in zip(context.variant.own, self.own, strict=True):
            mine = (slots == slot)[..., None]
            for path, weight in zip(paths, arrays, strict=True):
                if path == EMBED:
                    x = jnp.where(mine, model.with_weights({EMBED: weight}).embed(ids), x)
                else:
                    norms[path] = jnp.where(mine, weight, norms.get(path, base[path]))
        return model.with_weights(norms), x


def _hook_types(shapes: Shapes, code: HookCode) -> dict[str, list[Any]]:
    return {
        site: [shapes.whole(*like.shape, dtype=like.dtype) for like in each.arrays] for site, each in code.at.items()
    }


def _hook_logits(context: TraceContext, state: DeviceState, logits: Array, own: Array, arrays: Any) -> tuple[Any, ...]:
    return state, context.variant.hooks[0].run(LOGITS, arrays, logits, own > 0)


HOOK_LOGITS = Program(
    name="hook_logits",
    function=_hook_logits,
    inputs=lambda shapes, rows, variant: (
        shapes.logits(rows),
        shapes.array(rows),
        _hook_types(shapes, variant.hooks[0]),
    ),
    sizes=lambda _: (),
)


def _own_logits(
    context: TraceContext, state: DeviceState, logits: Array, own: Array, hidden: Array, table: Array
) -> tuple[DeviceState, Array]:
    new = context.model.with_weights({HEAD: table}).unembed(hidden[:, : context.size], norm=False)
    return state, jnp.where(own[..., None] > 0, new, logits)


OWN_LOGITS = Program(
    name="own_logits",
    function=_own_logits,
    inputs=lambda shapes, rows, _: (
        shapes.logits(rows),
        shapes.array(rows),
        shapes.hidden(shapes.max_rows),
        shapes.parameter(HEAD),
    ),
    sizes=lambda _: (),
    weights="outer",
)


def worth_copying(named: int, shapes: Shapes) -> int:
    """`Variant.slots_in_use`. A copy moves a slot's bytes three times, and each size is a program.

    The kernel for adapters skips idle slots itself, but not for experts, several devices or deterministic mode.
    """
    ops, alone = shapes.ops, shapes.layout.mesh.size == 1
    if "add_low_rank" in ops.tuned and alone and not (shapes.experts_per_token or ops.deterministic):
        return 0
    return next((size for size in (4, 16, 64) if named <= size <= shapes.limits.lora_slots // 4), 0)


def as_one_slot(adapter: Loaded, types: Sequence[LayerLora]) -> list[dict[str, LowRank]]:
    """With zeros where it has a lower rank than the slot, or nothing."""
    layers: Any = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), types)
    for filled, own in zip(layers, adapter.layers, strict=True):
        for role, low_rank in own.items():
            for key in ("a", "b", "stretch"):
                if (part := getattr(low_rank, key)) is not None:
                    getattr(filled[role], key)[tuple(map(slice, part.shape))] = part
    return layers


def _by_slot(function: Callable[..., Array], bank: Any, *others: Any) -> Any:
    """Maps over banks' arrays. `function` also gets the axis of the slots."""

    def of(first: LowRank, *rest: LowRank) -> LowRank:
        axes = LowRank(int(first.stacked), first.b.ndim - 2, None if first.stretch is None else 0, first.stacked)  # type: ignore[arg-type]
        return jax.tree.map(function, first, *rest, axes)

    return jax.tree.map(of, bank, *others, is_leaf=lambda node: isinstance(node, LowRank))


def _set_adapter(_: TraceContext, state: DeviceState, slot: Array, adapter: Any) -> tuple[DeviceState, None]:
    def put(old: Array, new: Array, axis: int) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(old, new, slot, axis)

    return state._replace(adapters=_by_slot(put, state.adapters, adapter)), None


SET_ADAPTER = Program(
    name="set_adapter",
    function=_set_adapter,
    inputs=lambda shapes, _, variant: (shapes.whole(), shapes.adapters(variant.ranks, slots=1)),
    sizes=lambda _: (),
    updates=("adapters",),
)
SET_STEERING = Program(
    name="set_steering",
    function=set_slot("steering"),
    inputs=lambda shapes, *_: (shapes.array(), shapes.steering()),
    sizes=lambda _: (),
    updates=("steering",),
)


def _into_bank(
    bank: Float[Array, "rows width"],
    rows: Int[Array, " tokens"],
    pixels: UInt8[Array, "units *unit"],
    grids: Grids,
    scale_and_offset: Float[Array, "2 3"],
    encoder: ImageEncoder,
    ops: Ops,
) -> Array:
    """Padding has rows past the bank's end."""
    scale, offset = scale_and_offset
    return bank.at[rows].set(encoder(pixels.astype(jnp.float32) * scale + offset, grids, ops), mode="drop")


def _encode_images(context: TraceContext, state: DeviceState, *inputs: Any) -> tuple[DeviceState, None]:
    # Every device encodes every image. The kernels still need a `shard_map` around them.
    encode: Any = context.layout.map(functools.partial(_into_bank, ops=context.ops), [()] * 6, ())
    return state._replace(images=encode(state.images, *inputs, context.model.vision)), None


def _image_types(shapes: Shapes, units: int, _: Variant) -> tuple[Any, ...]:
    images = shapes.limits.images
    assert images is not None
    return (
        shapes.whole(units * images.unit_tokens),
        shapes.whole(units, *images.unit, dtype=jnp.uint8),
        shapes.whole(min(units, IMAGES_AT_ONCE), 2),
        shapes.whole(2, 3, dtype=jnp.float32),
    )


ENCODE_IMAGES = Program(
    name="encode_images",
    function=_encode_images,
    inputs=_image_types,
    sizes=lambda shapes: shapes.limits.images.buckets[::-1] if shapes.limits.images else (),
    updates=("images",),
    weights="all",
    rows_each=lambda shapes: shapes.limits.images.unit_patches if shapes.limits.images else 1,
    pinned=False,
)
