"""All that stays on the devices from one step to the next, and the types of the arrays that programs take.

Each running request has a *slot*, which is its index in most of these arrays. Slot 0 and page 0 are spare: padding
writes to them, so no write needs a mask.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxserve.engine.adapters import STRETCHED, Ranks
from jaxserve.engine.hooks import HookCode
from jaxserve.engine.limits import Limits
from jaxserve.engine.speculation.drafter import Drafter
from jaxserve.kernels.ops import Ops
from jaxserve.models.layers.contracts import PagedSpec, StateSpec
from jaxserve.models.layers.decoder import EMBED, Decoder, Path
from jaxserve.models.layers.edits import LayerLora, LowRank
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.params import parameter_types, parameters
from jaxserve.sharding.mesh import Layout


class PenaltyTables[A: (np.ndarray, Array)](NamedTuple):
    """For each slot and token id: what the request has seen, and its bias."""

    history: A
    bias: A


class Drafts(NamedTuple):
    proposed: Int[Array, "slots steps"]
    accepted: Int[Array, "slots steps"]
    """Those of the last round, filled up with -1."""


class SteeringBank[A: (np.ndarray, Array)](NamedTuple):
    vectors: Float[A, "groups slots states hidden"]
    where: Bool[A, "groups slots positions"]


class DeviceState(NamedTuple):
    """A part is None if the engine has no use for it, or until a request first needs it.

    A program sees only the parts that it declares. Pools lay their groups' pages end to end, the image and adapter
    banks serve all groups, and every other array has a leading axis of data-parallel groups.
    """

    pools: Any = None
    """A `CacheArrays` for each layer. A pool is never reshaped, since XLA would then copy it.

    In a pool of recurrent states, each group has its slots' and then its snapshots."""
    page_table: Any = None
    """`[groups, kinds, slots, pages]`. It is updated by deltas, so a step's upload does not grow with the context."""
    lengths: Any = None
    last_tokens: Any = None
    """With these two, a decode row names only its slot, and can be queued before the host has read the step before."""
    images: Any = None
    """`[rows, width]`: the tokens of encoded images."""
    drafts: Any = None
    """Each slot's `Drafts`."""
    drafter_pools: Any = None
    drafter_states: Any = None
    """`[groups, slots, state]`: what the drafter goes on from."""
    penalties: PenaltyTables[Array] | None = None
    steering: SteeringBank[Array] | None = None
    adapters: Sequence[LayerLora] | None = None


@dataclasses.dataclass(frozen=True)
class Variant:
    """The switches of a trunk. A step without one of these runs a program that has no trace of it."""

    ranks: Ranks = ()
    """Of the adapters' slots. Empty if no row has an adapter."""
    own: tuple[tuple[Path, ...], ...] = ()
    """For each adapter that brings weights of its own to the trunk, which those are."""
    steers: bool = False
    takes_embeds: bool = False
    returns_states: bool = False
    hooks: tuple[HookCode, ...] = ()
    captured: tuple[str, ...] = ()
    slots_in_use: int = 0
    """Unless 0, the rows name at most so many of the adapters' slots, and the step multiplies by no others."""


PLAIN = Variant()


class Shapes:
    """An engine as its programs see it: types in place of arrays. It needs no device and no weights."""

    def __init__(self, model: Decoder, drafter: Drafter | None, ops: Ops, layout: Layout, limits: Limits) -> None:
        self.ops, self.layout, self.limits = ops, layout, limits
        self.config, self.dtype, self.experts_per_token = model.config, model.dtype, model.experts_per_token
        self.feature_size = None if drafter is None else drafter.feature_size
        self.max_rows = limits.row_buckets[-1]
        self.by_group, self.everywhere = layout.sharding("groups"), layout.sharding()

        self.weights = parameter_types((model, drafter), layout)
        self.structure: Any = jax.tree.structure((model, drafter))
        numbered, own = jax.tree.unflatten(self.structure, range(len(self.weights)))
        numbered.layers = numbered.vision = None
        self.outer_structure: Any = jax.tree.structure((numbered, own))
        self.outer: list[int] = jax.tree.leaves((numbered, own))
        """The weights outside the target's layers, by number."""

        slots = limits.max_running + 1
        self.state = DeviceState(
            pools=jax.tree.map(self._pool, model.cache_specs),
            page_table=self.array(len(limits.kinds), slots, limits.table_width),
            lengths=self.array(slots),
            last_tokens=self.array(slots),
            penalties=self.penalties(slots),
            steering=self.steering(slots),
        )
        if limits.images is not None:
            bank = self.whole(limits.image_rows, limits.images.width, dtype=self.dtype)
            self.state = self.state._replace(images=bank)
        if drafter is not None:
            self.state = self.state._replace(
                drafts=Drafts(*[self.array(slots, limits.drafts)] * 2),
                drafter_pools=jax.tree.map(self._pool, drafter.cache_specs),
                drafter_states=self.array(slots, drafter.state_size, dtype=self.dtype),
            )

    def array(self, *shape: int, dtype: DTypeLike = jnp.int32) -> Any:
        """The type of an array that has `shape` for each group."""
        return jax.ShapeDtypeStruct((self.layout.groups, *shape), dtype, sharding=self.by_group)

    def whole(self, *shape: int, dtype: DTypeLike = jnp.int32) -> Any:
        """The type of an array that every device holds whole."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.everywhere)

    def hidden(self, rows: int) -> Any:
        return self.array(rows, self.config.hidden_size, dtype=self.dtype)

    def logits(self, rows: int) -> Any:
        return self.array(rows, self.config.vocab_size, dtype=jnp.float32)

    def penalties(self, *slots: int) -> PenaltyTables[Any]:
        shape = (*slots, self.config.vocab_size)
        return PenaltyTables(self.array(*shape), self.array(*shape, dtype=jnp.float32))

    def steering(self, *slots: int) -> SteeringBank[Any]:
        vectors = self.array(*slots, self.config.num_layers + 1, self.config.hidden_size, dtype=self.dtype)
        return SteeringBank(vectors, self.array(*slots, self.limits.context_length, dtype=bool))

    def adapters(self, ranks: Ranks, slots: int | None = None) -> Any:
        """A bank whose slots have room for these ranks. By default it has the engine's number of slots."""
        count = slots or self.limits.lora_slots

        def of(linear: Linear, rank: int) -> LowRank:
            stacked, outputs = linear.op == "experts", linear.output_axes
            a = (*linear.output_shape[:stacked], count, rank, *linear.input_shape)
            stretch = self._placed((count, *linear.output_shape), jnp.float32, None, *outputs)
            return LowRank(
                self._placed(a, self.dtype, *outputs[:stacked], None, None, *linear.input_axes),
                self._placed((*linear.output_shape, count, rank), self.dtype, *outputs),
                stretch if linear.role + STRETCHED in dict(ranks) else None,
                stacked,
            )

        def of_layer(layer: nnx.Module) -> dict[str, LowRank]:
            linears = {node.role: node for _, node in nnx.iter_graph(layer) if isinstance(node, Linear)}
            return {role: of(linears[role], rank) for role, rank in ranks if role in linears}

        return list(map(of_layer, self.structure.unflatten(self.weights)[0].layers))

    def parameter(self, path: Path) -> Any:
        """A tied head has the embeddings' type."""
        params = dict(parameters(self.structure.unflatten(self.weights)[0]))
        return params.get(path, params[EMBED]).get_value()

    def _pool(self, spec: PagedSpec | StateSpec) -> Any:
        if isinstance(spec, StateSpec):
            spec, states = spec.with_room_for(self.limits.drafts), self.layout.groups * self.limits.states
            return self._placed((states, *spec.shape), spec.dtype(self.dtype), "groups", *spec.axes)
        pages = next(kind.pages + 1 for kind in self.limits.kinds if kind.window == spec.window)
        shape = (self.layout.groups * pages, self.limits.page_size, *spec.shape)
        return self._placed(shape, spec.dtype(self.dtype), "groups", None, *spec.axes)

    def _placed(self, shape: tuple[int, ...], dtype: DTypeLike, *axes: str | None) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.layout.sharding(*axes))


def bytes_each(types: Any) -> int:
    """What arrays of these types take on one device."""
    return sum(math.prod(t.sharding.shard_shape(t.shape)) * t.dtype.itemsize for t in jax.tree.leaves(types))
