"""What a layer needs besides its weights, its input and its cache, passed as one explicit argument.

A module holds weights and settings, and nothing of a run. So the same modules serve steps and take gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxserve.kernels.ops import Ops
from jaxserve.models.layers.edits import LayerLora, LowRank
from jaxserve.sharding.mesh import Layout


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """With a cache, `batch` is the data-parallel groups and `tokens` a ragged run of requests.

    Without one, each row of the batch is one padded sequence, and the ops are differentiable.
    """

    positions: Int[Array, "batch tokens"]
    """Each token's index in its sequence, and so in the cache. Masks and windows go by it."""
    rope_lengths: Int[Array, "batch tokens"]
    """The sequence length that sets each token's rope frequencies, for kinds that depend on it."""
    present: Bool[Array, "batch tokens"]
    """False at padding."""
    last_visible: Int[Array, "batch tokens"] | None = None
    """Where that is not the token's own position: an image sees all of itself. With a cache, its batch has this."""
    rope_positions: Int[Array, "batch tokens *axes"] | None = None
    """What rope turns each token by, where that is not its index. A last axis gives it several, such as an image's
    time, row and column, among which `Rope.position_axes` chooses."""
    layer_input: Float[Array, "batch tokens width"] | None = None
    """What the model gives this layer besides the residual stream: see `Decoder.layer_inputs`."""
    selected: Array | None = None
    """The keys that the latest indexer chose for each token: their addresses, or without a cache a mask."""
    ops: Ops = field(default_factory=Ops, metadata={"static": True})
    layout: Layout | None = field(default=None, metadata={"static": True})
    """The mesh to run the ops on, share by share. None leaves any sharding to the compiler; a cache needs one."""
    lora: LayerLora | None = None
    lora_slots: Int[Array, "batch tokens"] | None = None
    """Each token's adapter, or -1. None is the only one, for every token."""
    routed_experts: Int[Array, "batch tokens top_k"] | None = None
    """Those that the layer's tokens must take, where they are not -1."""
    tap: Callable[[str, Array], Array] | None = field(default=None, metadata={"static": True})
    captures_attention: bool = field(default=False, metadata={"static": True})
    """Without a cache, attention captures its weights."""
    remat: bool = field(default=False, metadata={"static": True})
    """A gradient computes each layer again, and keeps only what entered it."""

    def at(self, site: str, value: Array) -> Array:
        """A block passes its value at one of its `sites` through this."""
        return value if self.tap is None else self.tap(site, value)

    def low_rank(self, role: str) -> LowRank | None:
        return None if self.lora is None else self.lora.get(role)


def plain_context(x: Float[Array, "batch tokens *features"]) -> Context:
    """For whole sequences without padding, as in a vision tower."""
    positions = jnp.broadcast_to(jnp.arange(x.shape[1], dtype=jnp.int32), x.shape[:2])
    return Context(positions, jnp.full_like(positions, x.shape[1]), jnp.ones(x.shape[:2], bool))
