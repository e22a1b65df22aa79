"""What a layer needs besides its weights and its input, passed as one explicit argument."""

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import PagedBatch
from jaxserve.models.layers.edits import LayerLora, LowRank
from jaxserve.sharding.mesh import Axes, Layout


@dataclass(frozen=True)
class CacheSpec:
    """What a layer stores for each token. Layers with the same window share page ids."""

    shape: tuple[int, ...]
    axes: Axes
    window: int | None = None
    fp8: bool = False

    def dtype(self, model_dtype: DTypeLike) -> np.dtype:
        return np.dtype(np.uint8 if self.fp8 else model_dtype)


class LayerCache(NamedTuple):
    """One layer's pool and the step's view of it.

    The batch has a leading axis of groups, whose pages lie end to end.
    """

    pool: Array
    batch: PagedBatch


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """With a cache, `batch` is the data-parallel groups and `tokens` a ragged run of requests.

    Without one, each row of the batch is one padded sequence, and the ops are the differentiable references.
    """

    positions: Int[Array, "batch tokens"]
    rope_lengths: Int[Array, "batch tokens"]
    """The sequence length that sets each token's rope frequencies, for kinds that depend on it."""
    present: Bool[Array, "batch tokens"]
    """False at padding."""
    last_visible: Int[Array, "batch tokens"] | None = None
    """Where that is not the token's own position: an image sees all of itself. With a cache, its batch has this."""
    cache: LayerCache | None = None
    ops: Ops = field(default_factory=Ops, metadata={"static": True})
    layout: Layout | None = field(default=None, metadata={"static": True})
    """The mesh to run the ops on, share by share. None leaves any sharding to the compiler; a cache needs one."""
    lora: LayerLora | None = None
    lora_slots: Int[Array, "batch tokens"] | None = None
    """Each token's adapter, or -1. None is the only one, for every token."""
    maps: bool = field(default=False, metadata={"static": True})
    """Without a cache: attention returns its weights where it would return the pool."""
    remat: bool = field(default=False, metadata={"static": True})
    """A gradient computes each layer again, and keeps only what entered it."""

    def for_layer(self, cache: LayerCache | None, lora: LayerLora | None) -> "Context":
        return dataclasses.replace(self, cache=cache, lora=lora)

    def low_rank(self, role: str) -> LowRank | None:
        return None if self.lora is None else self.lora.get(role)
