"""BERT, for embeddings and as a cross-encoder."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.kernels.ops import Need
from jaxserve.models.config import Settings
from jaxserve.models.encoders.base import CrossEncoder, EncoderModel, attend, weights_of
from jaxserve.models.labels import Labels, of_rows
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.encoder import EncoderConfig, EncoderLayer, LayerNorm
from jaxserve.models.layers.linear import Embedding, Linear


class BertModel(EncoderModel):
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
        self.type_count = config.integer("type_vocab_size", 2) if self.has_types else 1
        self.needs = (Need.of("packed_attention", head_dim=encoder.head_dim),)
        self.words, self.positions = (
            Embedding(rows, encoder.hidden_size, dtype, std=1.0) for rows in (self.vocab_size, self.max_length)
        )
        self.types = Embedding(self.type_count, encoder.hidden_size, dtype, std=1.0) if self.has_types else None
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

    def attention_weights(self, states: Sequence[Array], ctx: Context) -> list[Array]:
        projected = (layer.attention.project(x, ctx) for layer, x in zip(self.layers, states[:-1], strict=True))
        return [weights_of(q, k, ctx, **self._by_offset()) for q, k, _ in projected]

    def _by_offset(self) -> dict[str, Any]:
        """What every layer's attention takes beside its queries, keys and values."""
        return {}

    def _position_rows(self, ids: Int[Array, "batch length"], ctx: Context) -> Int[Array, "batch length"]:
        return ctx.positions

    def _hidden_states(self, ids: Array, types: Array, ctx: Context, lengths: Array | None) -> list[Array]:
        words = self.words(ids).astype(jnp.float32)
        typed = words if self.types is None else words + self.types(types)
        states, by_offset = [self.norm(typed + self.positions(self._position_rows(ids, ctx)))], self._by_offset()
        for layer in self.layers:
            states.append(_run_layer(layer, states[-1], ctx, lengths, by_offset))
        return states


@jax.jit  # So that all layers are traced as one.
def _run_layer(layer: EncoderLayer, x: Array, ctx: Context, lengths: Array | None, by_offset: dict[str, Any]) -> Array:
    x = layer.attention_norm(x + layer.attention(x, ctx, functools.partial(attend, ctx, lengths, **by_offset)))
    return layer.mlp_norm(x + layer.mlp(x, ctx))


class Contriever(BertModel):
    """BERT as it is. Its mean without normalisation is what any encoder gets that declares no pooling."""

    def __init__(self, config: Settings, dtype: DTypeLike) -> None:
        config.expect(pooling="average")
        super().__init__(config, dtype)


class BertForSequenceClassification(BertModel, CrossEncoder):
    tensor_names = {**BertModel.tensor_names, "pooler": "pooler.dense", "classifier": "classifier"}

    def __init__(self, config: Settings, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        self.labels = Labels.from_config(config)
        hidden = self.config.dims("embed")
        self.pooler = Linear(hidden, {"_pooled": self.config.hidden_size}, dtype, bias=True)
        self.classifier = Linear(hidden, {"_labels": self.labels.count}, dtype, bias=True)

    def classify(self, pooled: Float[Array, "rows hidden"]) -> Float[Array, "rows labels"]:
        return of_rows(self.classifier, jnp.tanh(of_rows(self.pooler, pooled)))
