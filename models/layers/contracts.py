"""What a decoder's layer asks of its two blocks, and how a block keeps state from one step to the next.

A mixer's caches are a pytree, which has the same structure in three forms:

| Form | Leaves | Who makes it |
|---|---|---|
| `CacheSpecs` | What to allocate | The mixer, as `cache_spec` |
| `CacheViews` | Each array, with where the step's tokens lie in it | The engine, for every step |
| `CacheArrays` | Each array, updated | The mixer, as its output's `cache` |

The tree is a lone leaf for a mixer with one cache, and any dict or tuple of leaves for one with several. The leaf's
class says what kind of cache it is: pages of tokens, a state for each request, or another layer's.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypedDict

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.states import StateBatch
from jaxserve.models.layers.context import Context
from jaxserve.models.sites import Records
from jaxserve.sharding.mesh import Axes

type CacheSpecs = Any
type CacheViews = Any
type CacheArrays = Any


@dataclass(frozen=True)
class PagedSpec:
    """A cache with an entry for each token, in a pool `[pages, page_size, *shape]`.

    Caches with the same window share page ids, and keep only the pages of their window.
    """

    shape: tuple[int, ...]
    axes: Axes
    window: int | None = None
    fp8: bool = False

    def dtype(self, model_dtype: DTypeLike) -> np.dtype:
        return np.dtype(np.uint8 if self.fp8 else model_dtype)


class PagedView(NamedTuple):
    """The view of a `PagedSpec`. The batch has a leading axis of data-parallel groups, whose pages lie end to end."""

    pool: Array
    batch: PagedBatch


@dataclass(frozen=True)
class StateSpec:
    """A cache of fixed size for each request, in a pool `[states, *shape]` that also holds the snapshots."""

    shape: tuple[int, ...]
    axes: Axes
    wide: bool = False
    """It is in float32, whatever the model is in."""
    history: int | None = None
    """If given, it is a tail, `[states, tokens, *shape]`: an entry for so many last tokens, and one for each draft."""

    def dtype(self, model_dtype: DTypeLike) -> np.dtype:
        return np.dtype(np.float32 if self.wide else model_dtype)

    def with_room_for(self, drafts: int) -> "StateSpec":
        """The whole of one request's entry."""
        if self.history is None:
            return self
        return StateSpec((self.history + drafts, *self.shape), (None, *self.axes), self.wide)


class StateView(NamedTuple):
    """The view of a `StateSpec`. Data-parallel groups lie as in a `PagedView`."""

    pool: Array
    batch: StateBatch


@jax.tree_util.register_static
@dataclass(frozen=True)
class BorrowedSpec:
    """The whole spec of a mixer that reads an earlier layer's cache.

    It is a tree without leaves, so nothing is allocated, and it is its own `CacheArrays` too. Its view is the `Lent`
    that the earlier layer captures, with or without a cache.
    """

    layer: int


class Lent(NamedTuple):
    """A layer's keys and values, the step's own among them."""

    entries: PagedView | tuple[Array, Array]
    """Without a cache, the keys and the values themselves."""
    scales: Float[Array, "2"] | None
    """Those of an FP8 pool."""


def paged_specs(specs: CacheSpecs) -> list[PagedSpec]:
    """Those in one mixer's tree, or in a list of such trees."""
    return [spec for spec in jax.tree.leaves(specs) if isinstance(spec, PagedSpec)]


def state_specs(specs: CacheSpecs) -> list[StateSpec]:
    return [spec for spec in jax.tree.leaves(specs) if isinstance(spec, StateSpec)]


class Captures(TypedDict, total=False):
    """Values from inside one layer, for a caller to inspect. Under `jit`, those that nobody reads cost nothing."""

    entering: Float[Array, "batch tokens hidden"]
    """The residual stream that entered the layer."""
    attention_weights: Float[Array, "batch heads tokens tokens"]
    """Only without a cache, and if the context asks for them."""
    routed_experts: Int[Array, "batch tokens top_k"]
    lent: Lent
    selected: Array
    """Later layers get it as `Context.selected`."""
    records: Records
    """What `Edits.taps` asked for in this layer."""


class MixerOutput(NamedTuple):
    result: Float[Array, "batch tokens hidden"]
    cache: CacheArrays | None
    """None if it was given none."""
    captures: Captures
    parts: Float[Array, "parts batch tokens hidden"] | None = None
    """If given, they add up to `result`. See `Linear.with_parts`."""


class FeedForwardOutput(NamedTuple):
    result: Float[Array, "batch tokens hidden"]
    captures: Captures
    parts: Float[Array, "parts batch tokens hidden"] | None = None


class Mixer(Protocol):
    """An `nnx.Module` that moves information between tokens, such as attention.

    A block that has `sites`, the shapes of one token's values by name, passes those through `Context.at`.
    """

    @property
    def cache_spec(self) -> CacheSpecs: ...

    @property
    def heads(self) -> int:
        """What tensor parallelism has to divide."""

    def values_per_token(self, *, shares: int, groups: int) -> int:
        """About the most activations that a device has at one time, for each token of its data-parallel group.

        There are `groups` such groups, and the `shares` devices of each one split its heads and widths.
        """

    def __call__(
        self, x: Float[Array, "batch tokens hidden"], ctx: Context, cache: CacheViews | None = None
    ) -> MixerOutput:
        """Without a cache, each row of the batch is a whole sequence, and the result must be differentiable."""


class FeedForward(Protocol):
    """An `nnx.Module` that works on each token alone."""

    @property
    def experts_per_token(self) -> int:
        """0 for a dense block. Any other captures `routed_experts`."""

    def values_per_token(self, *, shares: int, groups: int) -> int:
        """As for a `Mixer`."""

    def __call__(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> FeedForwardOutput: ...
