"""ModernBERT: norms before the blocks, rope, a gated MLP, and local layers between the global ones."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.ops import Need
from jaxserve.models.config import Settings
from jaxserve.models.encoders.base import CrossEncoder, EncoderModel, attend, weights_of
from jaxserve.models.labels import Labels, of_rows
from jaxserve.models.layers.attention import FULL, SLIDING
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.encoder import ACTIVATIONS, EncoderConfig, LayerNorm
from jaxserve.models.layers.linear import Embedding, Linear
from jaxserve.models.layers.rope import Rope

_DEFAULTS = {"vocab_size": 50368, "intermediate_size": 1152, "num_hidden_layers": 22, "max_position_embeddings": 8192}
_THETAS = {FULL: ("global_rope_theta", 160_000.0), SLIDING: ("local_rope_theta", 10_000.0)}


class _Layer(nnx.Module):
    def __init__(self, config: Settings, encoder: EncoderConfig, kind: str, dtype: DTypeLike, *, first: bool) -> None:
        self.activation, self.rope = encoder.activation, _rope(config, kind, encoder.head_dim)
        self.reach = config.integer("local_attention", 128) // 2 if kind == SLIDING else None
        hidden, width = encoder.dims("embed"), encoder.dims("mlp", encoder.width)
        heads = {"heads": encoder.heads, "_dim": encoder.head_dim}
        attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
        self.attention_norm = None if first else _norm(config, encoder, dtype)
        self.qkv = Linear(hidden, {"_parts": 3, **heads}, dtype, bias=attention_bias)
        self.out = Linear(heads, hidden, dtype, bias=attention_bias)
        self.mlp_norm = _norm(config, encoder, dtype)
        self.gate_up = Linear(hidden, {"_parts": 2, **width}, dtype, bias=mlp_bias)
        self.down = Linear(width, hidden, dtype, bias=mlp_bias)

    def project(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> tuple[Array, Array, Array]:
        """From the residual stream to the queries, the keys and the values."""
        q, k, v = jnp.unstack(self.qkv(x if self.attention_norm is None else self.attention_norm(x), ctx), axis=2)
        rotation = self.rope.rotation(ctx)
        return rotation.of(q, interleaved=False), rotation.of(k, interleaved=False), v


@jax.jit  # So that the layers of one kind are traced as one.
def _run_layer(layer: _Layer, x: Array, ctx: Context, lengths: Array | None) -> Array:
    q, k, v = layer.project(x, ctx)
    x += layer.out(attend(ctx, lengths, q, k, v, scale=q.shape[-1] ** -0.5, reach=layer.reach), ctx)
    gate, up = jnp.unstack(layer.gate_up(layer.mlp_norm(x), ctx), axis=2)
    return x + layer.down(ACTIVATIONS[layer.activation](gate) * up, ctx)


class ModernBertModel(EncoderModel):
    tensor_names = {
        "words": "embeddings.tok_embeddings",
        "norm": "embeddings.norm",
        "layers.*.attention_norm": "layers.*.attn_norm",
        "layers.*.qkv": "layers.*.attn.Wqkv",
        "layers.*.out": "layers.*.attn.Wo",
        "layers.*.mlp_norm": "layers.*.mlp_norm",
        "layers.*.gate_up": "layers.*.mlp.Wi",
        "layers.*.down": "layers.*.mlp.Wo",
        "final_norm": "final_norm",
    }
    other_spellings = {r"^model\.": ""}
    has_types, type_count = False, 1

    def __init__(self, config: Settings, dtype: DTypeLike) -> None:
        config.expect(is_causal=False)
        self.config = encoder = EncoderConfig.from_config(
            config, activation="gelu", eps=1e-5, keys=("hidden_activation", "norm_eps")
        )
        self.vocab_size, self.max_length = config.integer("vocab_size"), config.integer("max_position_embeddings")
        self.needs = (Need.of("packed_attention", head_dim=encoder.head_dim),)
        every = 1 if "layer_types" in config else config.integer("global_attn_every_n_layers", 3)
        usual = [SLIDING if index % every else FULL for index in range(encoder.num_layers)]
        kinds = config.by_layer("layer_types", (SLIDING, FULL), usual)
        self.words = Embedding(self.vocab_size, encoder.hidden_size, dtype, std=1.0)
        self.norm, self.final_norm = _norm(config, encoder, dtype), _norm(config, encoder, dtype)
        self.layers = nnx.List([_Layer(config, encoder, kind, dtype, first=not n) for n, kind in enumerate(kinds)])

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        return cls(config.with_defaults(**_DEFAULTS), dtype)

    def ignores(self, tensor: str) -> bool:
        """The head for pretraining."""
        return tensor.startswith(("head.", "decoder."))

    @property
    def dtype(self) -> Any:
        return self.norm.weight.dtype

    def attention_weights(self, states: Sequence[Array], ctx: Context) -> list[Array]:
        pairs = zip(self.layers, states[:-1], strict=True)
        return [weights_of(*layer.project(x, ctx)[:2], ctx, reach=layer.reach) for layer, x in pairs]

    def _hidden_states(self, ids: Array, types: Array, ctx: Context, lengths: Array | None) -> list[Array]:
        states = [self.norm(self.words(ids))]
        for layer in self.layers:
            states.append(_run_layer(layer, states[-1], ctx, lengths))
        return [*states[:-1], self.final_norm(states[-1])]


class ModernBertForSequenceClassification(ModernBertModel, CrossEncoder):
    tensor_names = {
        **ModernBertModel.tensor_names,
        "pooler": "head.dense",
        "pooler_norm": "head.norm",
        "classifier": "classifier",
    }

    def __init__(self, config: Settings, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        self.labels = Labels.from_config(config)
        self.pooling = config.choice("classifier_pooling", ("cls", "mean"), "cls")
        self.activation = config.choice("classifier_activation", ACTIVATIONS, "gelu")
        hidden, bias = self.config.dims("embed"), config.flag("classifier_bias", False)
        self.pooler = Linear(hidden, {"_pooled": self.config.hidden_size}, dtype, bias=bias)
        self.pooler_norm = _norm(config, self.config, jnp.float32)
        self.classifier = Linear(hidden, {"_labels": self.labels.count}, dtype, bias=True)

    def classify(self, pooled: Float[Array, "rows hidden"]) -> Float[Array, "rows labels"]:
        return of_rows(self.classifier, self.pooler_norm(ACTIVATIONS[self.activation](of_rows(self.pooler, pooled))))


def _norm(config: Settings, encoder: EncoderConfig, dtype: DTypeLike) -> LayerNorm:
    return LayerNorm(encoder.hidden_size, encoder.eps, dtype, bias=config.flag("norm_bias", False))


def _rope(config: Settings, kind: str, head_dim: int) -> Rope:
    """transformers 5 has an object for each kind of layer. Older configs have a theta for each."""
    config.expect(rope_scaling=None)
    nested, (key, theta) = config.section("rope_parameters"), _THETAS[kind]
    if config.get("rope_parameters") and kind not in nested:
        raise nested.refuse(kind, "an object")
    if "rope_theta" not in (own := nested.section(kind)) and (theta := config.number(key, theta)) <= 1:
        raise config.refuse(key, "above 1")
    own.expect(rope_type="default", partial_rotary_factor=1)
    if head_dim % 2:
        raise config.refuse("num_attention_heads", "a divisor of hidden_size that leaves heads of an even size")
    return Rope.from_config(Settings({"rope_theta": own.number("rope_theta", theta)}), head_dim)
