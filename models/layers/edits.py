"""Changes to one run of a model that leave its weights alone: low-rank adapters, steering and hooks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxserve.errors import InvalidArgumentError
from jaxserve.models.sites import Taps

_RANK_STRETCH = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """What some adapters add to one `Linear`. A fused one has a share of the rank for each part."""

    a: Float[Array, "slots rank *inputs"]
    b: Float[Array, "*outputs slots rank"]
    stretch: Float[Array, "slots *outputs"] | None = None
    """For DoRA: what multiplies each of the `Linear`'s own outputs, less one."""
    stacked: bool = field(default=False, metadata={"static": True})
    """It is for a stack of experts, which are then the first axis of `a` too."""

    def stretched(self, y: Array, slots: Int[Array, "batch tokens"] | None, rows: Any = ...) -> Array:
        """`y`, which has these `rows` of the last axis of the outputs, times each token's own factors."""
        if self.stretch is None:
            return y
        stretch = self.stretch if rows is ... else self.stretch[..., rows]
        own = (
            stretch[0]
            if slots is None
            else stretch.at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        )
        return (y * (1 + own)).astype(y.dtype)


type LayerLora = Mapping[str, LowRank]
"""By `Linear.role`."""


class Edits(NamedTuple):
    """Each layer's adapters, the steering, what images add, hooks, and the routing to replay."""

    lora: Sequence[LayerLora] | None = None
    steer: Callable[[int, Array], Array] | None = None
    """From a hidden state's number and its value to the value to go on with."""
    added: Sequence[Array] = ()
    """To the results of the first layers, one each."""
    taps: Taps = Taps()
    routed_experts: Int[Array, "batch tokens layers top_k"] | None = None

    def steered(self, index: int, x: Array) -> Array:
        return x if self.steer is None else self.steer(index, x)


NO_EDITS = Edits()


def slot_by_slot(
    low_rank: LowRank, slots: Int[Array, "batch tokens"] | None, through: Callable[[Array, Array], Array]
) -> Array:
    """Each token's own `through(a, b)`, with bits that depend on neither its slot nor the room that the slots have.

    It gets one slot's `a` and `b` for a fixed stretch of the rank at a time. A stretch of zeros changes nothing.
    """
    (count, rank, *inputs), outputs = low_rank.a.shape, low_rank.b.shape[:-2]
    padding = (0, -rank % _RANK_STRETCH)
    a = jnp.pad(low_rank.a, [(0, 0), padding, *[(0, 0)] * len(inputs)]).reshape(-1, _RANK_STRETCH, *inputs)
    b = jnp.pad(low_rank.b, [*[(0, 0)] * (len(outputs) + 1), padding]).reshape(*outputs, -1, _RANK_STRETCH)
    like = jax.eval_shape(through, a[0], b[..., 0, :])

    def add(index: Array, total: Array) -> Array:
        own = True if slots is None else jnp.expand_dims(slots == index // (len(a) // count), range(2, total.ndim))
        return jnp.where(own, total + through(a[index], b[..., index, :]), total)

    return jax.lax.fori_loop(0, len(a), add, jnp.zeros(like.shape, jnp.float32)).astype(like.dtype)


def state_index(name: str, index: object, layers: int) -> int:
    """Hidden states are numbered as in transformers: n enters layer n, and the last is the final, normalised one."""
    if isinstance(index, bool) or not isinstance(index, int | np.integer) or not -layers - 1 <= int(index) <= layers:
        raise InvalidArgumentError(f"{name} names {index!r}, but this model's hidden states are 0 to {layers}.")
    return int(index) % (layers + 1)


def among(name: str, chosen: object, positions: Any, lengths: Any) -> Any:
    """Which `positions` are in a slice or a list. A negative entry counts back from `lengths`. For NumPy and JAX."""

    def resolved(position: object) -> Any:
        if not isinstance(position, int | np.integer) or isinstance(position, bool) or abs(int(position)) >= 2**30:
            raise InvalidArgumentError(f"{name} holds {position!r}, but must be a slice or a list of positions.")
        return int(position) + (lengths if int(position) < 0 else 0)

    if isinstance(chosen, slice) and chosen.step in (None, 1):
        started = positions >= resolved(chosen.start or 0)
        return started if chosen.stop is None else started & (positions < resolved(chosen.stop))
    entries = np.asarray(chosen, object).ravel().tolist()
    found = positions < 0
    for entry in entries:
        found |= positions == resolved(entry)
    return found
