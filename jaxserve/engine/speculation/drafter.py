"""What plugs into the draft-and-verify loop: what a drafter remembers of a step, and how it guesses.

A drafter's pools share the target's page ids, so they are cached, evicted and preempted with the target's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from flax import nnx
from jaxtyping import Array, Float, Int

from jaxserve.kernels.ops import Need
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheArrays, CacheSpecs, CacheViews
from jaxserve.models.layers.decoder import Decoder, StackOutput


class Place(Protocol):
    def __call__(self, first: int, pools: Sequence[CacheArrays], count: int = 1) -> tuple[Context, list[CacheViews]]:
        """Where each row is in these pools, so many positions after its last token.

        With a `count`, each has a block of that many tokens, or of its `counts` if that is fewer. The blocks lie end to
        end, and a token sees all of its own.
        """


class Chain(NamedTuple):
    """The rows to draft for. Every array is `[groups, rows, ...]`."""

    steps: int
    counts: Int[Array, "groups rows"]
    """The last token and the drafts that will be verified."""
    last_tokens: Int[Array, "groups rows"]
    states: Float[Array, "groups rows state"]
    """What `remember` gave for the token before the last."""
    place: Place
    in_target: Callable[[Mapping[int, CacheSpecs]], tuple[Context, list[CacheViews]]]
    """Where the token before the last is, in the caches of these layers of the target."""
    choose: Callable[[Array | int, Array, Array], Array]
    """The draft with this number, from logits and the ids that they are for."""


class Drafter(nnx.Module):
    cache_specs: list[CacheSpecs]
    kernel_needs: frozenset[Need] = frozenset()
    feature_size = state_size = 0
    looks_ahead = False
    """What it stores at a position depends on the next token too."""
    looks_back = 0
    """How many positions before their windows it reads of the target's caches."""
    copies = False
    """It has nothing to propose unless the text repeats itself."""

    def most_drafts(self, asked: int | None) -> int:
        """In a round, given `speculative_num_steps`."""
        return asked or 3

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
        """The pools, in which it may write from the position before the last token's on, and the drafts."""
        raise NotImplementedError
