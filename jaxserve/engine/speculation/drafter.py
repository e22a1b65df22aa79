"""What plugs into the draft-and-verify loop: what a drafter remembers of a step, and how it guesses.

A drafter's pools share the target's page ids, so they are cached, evicted and preempted with the target's.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Float, Int

from jaxserve.kernels.ops import Need
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheArrays, CacheSpecs, CacheViews
from jaxserve.models.layers.decoder import Decoder, StackOutput


class Chain(NamedTuple):
    """The rows to draft for. Every array is `[groups, rows, ...]`."""

    steps: int
    last_tokens: Int[Array, "groups rows"]
    states: Float[Array, "groups rows state"]
    """What `remember` gave for the token before the last."""
    place: Callable[[int, Sequence[CacheArrays]], tuple[Context, list[CacheViews]]]
    """Where each row is so many positions after its last token, in these pools."""
    choose: Callable[[int, Array, Array], Array]
    """The draft with this number, from logits and the ids that they are for."""


class Drafter(nnx.Module):
    cache_specs: list[CacheSpecs]
    kernel_needs: frozenset[Need] = frozenset()
    feature_size = state_size = 0
    looks_ahead = False
    """What it stores at a position depends on the next token too."""

    def values_per_token(self, groups: int) -> int:
        return 0

    def features(self, target_output: StackOutput) -> Float[Array, "groups tokens features"]:
        """What it reads of the target's results."""
        return target_output.hidden[..., :0]

    def remember(
        self, target: Decoder, ids: Array, next_ids: Array, features: Array, ctx: Context, caches: list[CacheViews]
    ) -> tuple[list[CacheArrays], Float[Array, "groups tokens state"]]:
        """Stores a step's tokens. Returns the pools, and a state for each token."""
        raise NotImplementedError

    def propose(
        self, target: Decoder, pools: list[CacheArrays], chain: Chain
    ) -> tuple[list[CacheArrays], Int[Array, "groups rows steps"]]:
        """The pools, in which it may write from the last token's position on, and the drafts."""
        raise NotImplementedError
