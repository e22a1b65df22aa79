"""What the loader, the engine and `forward` need of any encoder."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxserve.errors import InvalidArgumentError
from jaxserve.kernels.attention.bidirectional import all_offsets, by_offset, full_attention
from jaxserve.kernels.matmul import einsum32
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import spread
from jaxserve.models.ids import checked_ids
from jaxserve.models.labels import Labels
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.encoder import EncoderConfig
from jaxserve.models.layers.model import Model


class EncoderModel(Model):
    """A text model in which every token sees its whole sequence, so that it has no cache. A family subclasses this."""

    config: EncoderConfig
    vocab_size: int
    max_length: int
    """The positions that it has."""
    type_count: int
    """Token types run from 0 to one less than this."""
    has_types: ClassVar[bool] = True
    """Otherwise the only type is 0, whatever a tokenizer says."""

    def packed(
        self, ids: Int[Array, " tokens"], types: Int[Array, " tokens"], lengths: Int[Array, " rows"], ops: Ops
    ) -> Float[Array, "tokens hidden"]:
        """The last hidden states of sequences that lie end to end. Those of the padding after them mean nothing."""
        row, position = spread(lengths, len(ids))
        present = position < lengths[row]
        ctx = Context(jnp.where(present, position, 0)[None], lengths[row][None], present[None], ops=ops)
        return self._hidden_states(ids[None], types[None], ctx, lengths)[-1][0]

    def forward(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, token_type_ids: ArrayLike | None = None
    ) -> tuple[Array, list[Array], Context]:
        """float32 last hidden states `[batch, length, hidden]`; from a cross-encoder, logits `[batch, labels]`.

        Also all hidden states, and their context. Differentiable. `attention_mask` is 0 at padding, on either side.
        """
        ids = checked_ids("input_ids", input_ids, self.vocab_size)
        if ids.shape[1] > self.max_length:
            raise InvalidArgumentError(
                f"input_ids has {ids.shape[1]} tokens a row, but the model has {self.max_length} positions. Cut them."
            )
        present = jnp.ones(ids.shape, bool) if attention_mask is None else jnp.asarray(attention_mask) != 0
        types = jnp.zeros_like(ids)
        if token_type_ids is not None:
            types = checked_ids("token_type_ids", token_type_ids, self.type_count)
        for name, array in (("attention_mask", present), ("token_type_ids", types)):
            if array.shape != ids.shape:
                raise InvalidArgumentError(f"{name} has shape {array.shape}, but must match the input's {ids.shape}.")
        positions = jnp.maximum(jnp.arange(ids.shape[1]) - present.argmax(axis=1)[:, None], 0)
        ctx = Context(positions, jnp.broadcast_to(present.sum(1, keepdims=True), ids.shape), present)
        states = self._hidden_states(ids, types, ctx, None)
        return self._result(states[-1].astype(jnp.float32), present), states, ctx

    def attention_weights(
        self, states: Sequence[Array], ctx: Context
    ) -> list[Float[Array, "batch heads length length"]]:
        """Of each layer, from the hidden states and the context that `forward` gave."""
        raise NotImplementedError

    def _hidden_states(self, ids: Array, types: Array, ctx: Context, lengths: Array | None) -> list[Array]:
        """Numbered as in transformers. With `lengths`, the batch is one row of packed sequences."""
        raise NotImplementedError

    def _result(self, h: Float[Array, "batch length hidden"], present: Bool[Array, "batch length"]) -> Array:
        return h


class CrossEncoder(EncoderModel):
    """An encoder with a classifier, which scores a text or a pair of texts."""

    labels: Labels
    pooling = "cls"
    """What the classifier reads: `cls`, the first token's state, or the `mean` of all."""

    def classify(self, pooled: Float[Array, "rows hidden"]) -> Float[Array, "rows labels"]:
        """float32 logits."""
        raise NotImplementedError

    def _result(self, h: Float[Array, "batch length hidden"], present: Bool[Array, "batch length"]) -> Array:
        if self.pooling == "cls":
            return self.classify(h[jnp.arange(len(h)), present.argmax(axis=1)])
        return self.classify(h.sum(1, where=present[..., None]) / jnp.maximum(present.sum(1, keepdims=True), 1))


def attend(ctx: Context, lengths: Array | None, q: Array, k: Array, v: Array, **options: Any) -> Array:
    """On `[batch, tokens, heads, dim]`: padded rows, or with `lengths` one row of packed sequences."""
    if lengths is None:
        return full_attention(q, k, v, present=ctx.present, **options)
    return ctx.ops["packed_attention"](q[0], k[0], v[0], lengths, **options)[None]


def weights_of(
    q: Array, k: Array, ctx: Context, *, reach: int | None = None, bias: Array | None = None
) -> Float[Array, "batch heads tokens tokens"]:
    """The weights that `attend` gives the values of padded rows."""
    scores = einsum32("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    return jax.nn.softmax(by_offset(scores, all_offsets(q.shape[1]), reach, bias), where=ctx.present[:, None, None])
