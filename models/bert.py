"""BERT, for embeddings and as a cross-encoder."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.errors import InvalidArgumentError
from jaxserve.kernels.bidirectional import full_attention
from jaxserve.kernels.ops import Need, Ops
from jaxserve.kernels.paged import spread
from jaxserve.models.config import Settings
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.encoder import EncoderConfig, EncoderLayer, LayerNorm
from jaxserve.models.layers.ids import checked_ids
from jaxserve.models.layers.linear import Embedding, Linear
from jaxserve.models.layers.model import Model


class BertModel(Model):
    tensor_names = {
        "words": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "types": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
        "layers.*.attention.q": "encoder.layer.*.attention.self.query",
        "layers.*.attention.k": "encoder.layer.*.attention.self.key",
        "layers.*.attention.v": "encoder.layer.*.attention.self.value",
        "layers.*.attention.out": "encoder.layer.*.attention.output.dense",
        "layers.*.attention_norm": "encoder.layer.*.attention.output.LayerNorm",
        "layers.*.mlp.up": "encoder.layer.*.intermediate.dense",
        "layers.*.mlp.down": "encoder.layer.*.output.dense",
        "layers.*.mlp_norm": "encoder.layer.*.output.LayerNorm",
    }
    other_spellings = {r"^bert\.": "", r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}

    def __init__(self, config: Settings, dtype: DTypeLike) -> None:
        config.expect(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
        self.config = encoder = EncoderConfig.from_config(config, activation="gelu", eps=1e-12)
        self.vocab_size = config.integer("vocab_size", 30522)
        self.max_length = config.integer("max_position_embeddings", 512)
        self.type_count = config.integer("type_vocab_size", 2)
        self.needs = (Need.of("packed_attention", head_dim=encoder.head_dim),)
        self.words, self.positions, self.types = (
            Embedding(rows, encoder.hidden_size, dtype, std=1.0)
            for rows in (self.vocab_size, self.max_length, self.type_count)
        )
        self.norm = LayerNorm(encoder.hidden_size, encoder.eps, dtype)
        self.layers = nnx.List([EncoderLayer(encoder, dtype) for _ in range(encoder.num_layers)])

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        return cls(config, dtype)

    def ignores(self, tensor: str) -> bool:
        """The heads for pretraining, and a stored `arange`."""
        return tensor.startswith(("pooler.", "cls.")) or tensor == "embeddings.position_ids"

    @property
    def dtype(self) -> Any:
        return self.norm.weight.dtype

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
        """float32 last hidden states `[batch, length, hidden]`; from a classifier, logits `[batch, labels]`.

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
        first = present.argmax(axis=1)
        positions = jnp.maximum(jnp.arange(ids.shape[1]) - first[:, None], 0)
        ctx = Context(positions, jnp.broadcast_to(present.sum(1, keepdims=True), ids.shape), present)
        states = self._hidden_states(ids, types, ctx, None)
        return self._result(states[-1], first), states, ctx

    def _result(self, h: Float[Array, "batch length hidden"], first: Int[Array, " batch"]) -> Array:
        return h.astype(jnp.float32)

    def _hidden_states(self, ids: Array, types: Array, ctx: Context, lengths: Array | None) -> list[Array]:
        states = [self.norm(self.words(ids).astype(jnp.float32) + self.types(types) + self.positions(ctx.positions))]
        for layer in self.layers:
            states.append(_run_layer(layer, states[-1], ctx, lengths))
        return states


@jax.jit  # So that all layers are traced as one.
def _run_layer(layer: EncoderLayer, x: Array, ctx: Context, lengths: Array | None) -> Array:
    """With `lengths`, the batch is one row of packed sequences."""

    def packed(q: Array, k: Array, v: Array, scale: float) -> Array:
        return ctx.ops["packed_attention"](q[0], k[0], v[0], lengths, scale=scale)[None]

    attend = functools.partial(full_attention, present=ctx.present) if lengths is None else packed
    x = layer.attention_norm(x + layer.attention(x, ctx, attend))
    return layer.mlp_norm(x + layer.mlp(x, ctx))


class Contriever(BertModel):
    """BERT as it is. Its mean without normalisation is what any encoder gets that declares no pooling."""

    def __init__(self, config: Settings, dtype: DTypeLike) -> None:
        config.expect(pooling="average")
        super().__init__(config, dtype)


class BertForSequenceClassification(BertModel):
    tensor_names = {**BertModel.tensor_names, "pooler": "pooler.dense", "classifier": "classifier"}

    def __init__(self, config: Settings, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        names = config.get("id2label")
        if names is not None and not (isinstance(names, dict) and names):
            raise config.refuse("id2label", "an object with an entry for each label")
        self.labels = len(names) if names else config.integer("num_labels", 2)
        older = config.get("sbert_ce_default_activation_function")
        activation = config.section("sentence_transformers").get("activation_fn", older)
        self.score_activation = None if activation is None else str(activation)
        """The PyTorch class that `config.json` names to turn logits into scores."""
        hidden = self.config.dims("embed")
        self.pooler = Linear(hidden, {"_pooled": self.config.hidden_size}, dtype, bias=True)
        self.classifier = Linear(hidden, {"_labels": self.labels}, dtype, bias=True)

    def classify(self, first: Float[Array, "rows hidden"]) -> Float[Array, "rows labels"]:
        """float32 logits from each sequence's first hidden state. In 16 bits, many scores would tie."""
        zeros = jnp.zeros((1, len(first)), jnp.int32)
        ctx = Context(zeros, zeros, zeros == 0)
        pooled = jnp.tanh(self.pooler(first[None].astype(jnp.float32), ctx))
        return self.classifier(pooled, ctx)[0]

    def _result(self, h: Float[Array, "batch length hidden"], first: Int[Array, " batch"]) -> Array:
        return self.classify(h[jnp.arange(len(h)), first])


ENCODERS: dict[str, type[BertModel]] = {
    "BertForSequenceClassification": BertForSequenceClassification,
    "BertModel": BertModel,
    "Contriever": Contriever,
}


def encoder_family(config: Mapping[str, Any] | Settings) -> type[BertModel] | None:
    names = config.get("architectures")
    found = [ENCODERS[name] for name in map(str, names) if name in ENCODERS] if isinstance(names, list) else []
    return found[0] if found else None
