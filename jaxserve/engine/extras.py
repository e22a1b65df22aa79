"""What only some steps need on the device: adapters, steering, given embeddings, and hidden states to return.

Each is a switch of the trunk's `Variant`, so a step without it runs a program that has no trace of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxserve.engine.adapters import Loaded, Ranks
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.edits import Edits, LayerLora, LowRank
from jaxserve.models.layers.linear import Linear
from jaxserve.sharding.mesh import Layout


class Variant(NamedTuple):
    ranks: Ranks = ()
    steers: bool = False
    takes_embeds: bool = False
    returns_states: bool = False


PLAIN = Variant()


class SteeringBank[A: (np.ndarray, Array)](NamedTuple):
    vectors: Float[A, "groups slots states hidden"]
    where: Bool[A, "groups slots positions"]


class Extras(NamedTuple):
    rows: Int[Array, "groups rows 2"]
    """Each row's adapter slot or -1, and whether it steers."""
    lora: Sequence[LayerLora] | None
    steering: SteeringBank[Array] | None
    embeds: Float[Array, "groups tokens hidden"] | None
    """For the ids that equal the vocabulary's size."""

    def edits(self, layout: Layout, row: Array, slots: Array, positions: Array) -> tuple[Edits, Array]:
        """From each token's row, slot and position. Also returns each token's adapter slot."""
        own = layout.each_group(lambda rows, row: rows[row])(self.rows, row)
        if (bank := self.steering) is None:
            return Edits(self.lora), own[..., 0]
        chosen = (own[..., 1] > 0) & layout.each_group(lambda where, *at: where[at])(bank.where, slots, positions)

        def steer(index: int, x: Array) -> Array:
            vectors = layout.each_group(lambda vectors, slots: vectors[slots, index])(bank.vectors, slots)
            return x + jnp.where(chosen[..., None], vectors, 0)

        return Edits(self.lora, steer), own[..., 0]


def lora_types(model: Decoder, layout: Layout, ranks: Ranks, slots: int) -> list[dict[str, LowRank]]:
    def of(linear: Linear, rank: int) -> LowRank:
        a = ((slots, rank, *linear.input_shape), (None, None, *linear.input_axes))
        b = ((*linear.output_shape, slots, rank), linear.output_axes)
        types: list[Any] = [
            jax.ShapeDtypeStruct(shape, model.dtype, sharding=layout.sharding(*axes)) for shape, axes in (a, b)
        ]
        return LowRank(*types)

    def of_layer(layer: nnx.Module) -> dict[str, LowRank]:
        linears = {
            node.role: node for _, node in nnx.iter_graph(layer) if isinstance(node, Linear) and node.op != "experts"
        }
        return {role: of(linears[role], rank) for role, rank in ranks if role in linears}

    return list(map(of_layer, model.layers))


def as_one_slot(adapter: Loaded, types: Sequence[LayerLora]) -> list[dict[str, LowRank]]:
    """With zeros where it has a lower rank than the slot, or nothing."""
    layers: Any = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), types)
    for filled, own in zip(layers, adapter.layers, strict=True):
        for role, (a, b) in own.items():
            filled[role].a[:, : a.shape[1]], filled[role].b[..., : a.shape[1]] = a, b
    return layers


def set_adapter(bank: Sequence[LayerLora], slot: Array, adapter: Sequence[LayerLora]) -> Any:
    def put(old: LowRank, new: LowRank) -> LowRank:
        update = jax.lax.dynamic_update_slice_in_dim
        return LowRank(update(old.a, new.a, slot, 0), update(old.b, new.b, slot, old.b.ndim - 2))

    return jax.tree.map(put, bank, adapter, is_leaf=lambda node: isinstance(node, LowRank))
