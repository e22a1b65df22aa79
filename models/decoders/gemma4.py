"""Gemma 4: dense or with experts beside each MLP, and in the small models with shared caches and an embedding
for each layer.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.kernels.experts import SILU, TANH_GELU
from jaxserve.kernels.routing import Routing
from jaxserve.kernels.store import rms_norm
from jaxserve.models.config import Settings
from jaxserve.models.decoders.gemma3 import Gemma3
from jaxserve.models.layers.attention import FULL, SLIDING, Attention, AttentionConfig
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import BorrowedSpec, FeedForwardOutput
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, DecoderLayer, LayerOutput
from jaxserve.models.layers.linear import Embedding, Linear
from jaxserve.models.layers.mlp import ACTIVATIONS, GatedMLP
from jaxserve.models.layers.moe import MoE, MoEConfig
from jaxserve.models.layers.norm import RMSNorm
from jaxserve.models.layers.params import NonTrainable, declare
from jaxserve.models.layers.rope import MOST_DIMENSIONS
from jaxserve.models.vision.gemma4 import TOWER_NAMES, Gemma4ImageEncoder

_GATES = {"gelu_pytorch_tanh": TANH_GELU, "silu": SILU}
_LAYER_NAMES: dict[str, str | tuple[str, ...]] = {
    "factor": "layer_scalar",
    "mlp.dense.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.dense.down": "mlp.down_proj",
    "mlp.after_dense": "post_feedforward_layernorm_1",
    "mlp.sparse_norm": "pre_feedforward_layernorm_2",
    "mlp.after_sparse": "post_feedforward_layernorm_2",
    "mlp.router_scale": "router.scale",
    "mlp.sparse.router": "router.proj",
    "mlp.sparse.factors": "router.per_expert_scale",
    "mlp.sparse.experts.gate_up": ("experts.#.gate_proj", "experts.#.up_proj"),
    "mlp.sparse.experts.down": "experts.#.down_proj",
    "own_embedding.gate": "per_layer_input_gate",
    "own_embedding.out": "per_layer_projection",
    "own_embedding.norm": "post_per_layer_input_norm",
}


class _DenseAndSparse(nnx.Module):
    """A dense MLP beside experts. The MLP takes the layer's normalised input; the others have norms of their own."""

    def __init__(self, config: Settings, decoder: DecoderConfig, dense: GatedMLP, dtype: DTypeLike) -> None:
        routing = Routing(config.integer("num_experts"), config.integer("top_k_experts"), normalize=True)
        if routing.top_k > routing.experts:
            raise config.refuse("top_k_experts", f"at most num_experts ({routing.experts})")
        sizes = (decoder.hidden_size, config.integer("moe_intermediate_size"))
        gate = _GATES[config.choice("hidden_activation", _GATES)]
        experts = MoEConfig(*sizes, routing, biased=False, shared=0, fuse_shared=False, gate=gate, factors=True)
        self.dense, self.sparse, self.experts_per_token = dense, MoE(experts, dtype), routing.top_k
        self.after_dense, self.sparse_norm, self.after_sparse = (decoder.norm(dtype) for _ in range(3))
        self.router_scale = declare((decoder.hidden_size,), dtype, (None,), mean=1.0, std=0.1)

    @property
    def sites(self) -> dict[str, tuple[int, ...]]:
        return self.dense.sites | self.sparse.sites

    def values_per_token(self, *, shares: int, groups: int) -> int:
        return sum(block.values_per_token(shares=shares, groups=groups) for block in (self.dense, self.sparse))

    def __call__(self, x: Array, ctx: Context, stream: Array | None = None) -> FeedForwardOutput:
        """`stream` is `x` before its norm."""
        stream = x if stream is None else stream
        scale = self.router_scale[...].astype(jnp.float32) * x.shape[-1] ** -0.5
        routed = self.sparse(self.sparse_norm(stream), ctx, rms_norm(stream, scale, self.sparse_norm.eps))
        return routed._replace(result=self.after_dense(self.dense(x, ctx).result) + self.after_sparse(routed.result))


class _OwnEmbedding(nnx.Module):
    """Brings a layer's own embedding of each token into the residual stream, through a gate."""

    def __init__(self, decoder: DecoderConfig, width: int, activation: str, dtype: DTypeLike) -> None:
        hidden, own = {"embed": decoder.hidden_size}, {"_width": width}
        self.gate, self.out, self.norm = Linear(hidden, own, dtype), Linear(own, hidden, dtype), decoder.norm(dtype)
        self.activation = activation

    def __call__(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> Float[Array, "batch tokens hidden"]:
        assert ctx.layer_input is not None, "The model was given no ids."
        gated = ACTIVATIONS[self.activation](self.gate(x, ctx).astype(jnp.float32)) * ctx.layer_input
        return self.norm(self.out(gated.astype(x.dtype), ctx))


class Gemma4Layer(DecoderLayer):
    def __init__(self, config: Settings, decoder: DecoderConfig, attention: AttentionConfig, dtype: DTypeLike) -> None:
        activation = config.choice("hidden_activation", ACTIVATIONS)
        doubled = config.flag("use_double_wide_mlp", False) and attention.lender is not None
        width = config.integer("intermediate_size") * (1 + doubled)
        mlp = GatedMLP(decoder.hidden_size, width, dtype, activation=activation)
        own_width = config.integer("hidden_size_per_layer_input", minimum=0)
        self.own_embedding = _OwnEmbedding(decoder, own_width, activation, dtype) if own_width else None
        self.factor = declare((1,), dtype, (None,), mean=1.0, std=0.0, kind=NonTrainable)
        sparse = config.flag("enable_moe_block", False)
        super().__init__(
            decoder, Attention(attention, dtype), _DenseAndSparse(config, decoder, mlp, dtype) if sparse else mlp, dtype
        )

    def feed_forward(self, normed: Array, stream: Array, ctx: Context) -> FeedForwardOutput:
        return self.mlp(normed, ctx, stream) if isinstance(self.mlp, _DenseAndSparse) else self.mlp(normed, ctx)

    def __call__(
        self, x: Array, ctx: Context, cache: Any = None, mixer_input: Array | None = None, next_norm: Any = None
    ) -> LayerOutput:
        """It changes the stream after its blocks, so it leaves the next norm to its caller."""
        output = super().__call__(x, ctx, cache, mixer_input)
        x = output.stream if self.own_embedding is None else output.stream + self.own_embedding(output.stream, ctx)
        return output._replace(stream=x * self.factor[...])


class _LayerEmbeddings(nnx.Module):
    """An embedding of each token for each layer: half looked up by its id, and half projected from the main one."""

    def __init__(self, config: Settings, decoder: DecoderConfig, dtype: DTypeLike) -> None:
        width, layers = config.integer("hidden_size_per_layer_input"), decoder.num_layers
        rows = config.integer("vocab_size_per_layer_input", 262_144, minimum=decoder.vocab_size)
        self.table = Embedding(rows, layers * width, dtype, std=width**-0.5, shares=decoder.shares, scale=width**0.5)
        self.projection = Linear({"embed": decoder.hidden_size}, {"_layers": layers, "_width": width}, dtype)
        self.norm = RMSNorm(width, decoder.norm_eps, dtype)
        self.pad_id = config.integer("pad_token_id", 0, minimum=0)
        """An image's tokens look it up."""

    def __call__(self, ids: Array, x: Array, ctx: Context) -> Float[Array, "batch tokens layers width"]:
        projected = self.norm(self.projection(x, ctx) * x.shape[-1] ** -0.5)
        return (projected + self.table(jnp.where(ids < 0, self.pad_id, ids)).reshape(projected.shape)) * 0.5**0.5


class Gemma4(Decoder):
    tensor_names = {
        **Gemma3.tensor_names,
        **{
            f"layers.*.{ours}": tuple(
                f"model.layers.*.{name}" for name in ([theirs] if isinstance(theirs, str) else theirs)
            )
            for ours, theirs in _LAYER_NAMES.items()
        },
        "layer_embeddings.table": "model.embed_tokens_per_layer",
        "layer_embeddings.projection": "model.per_layer_model_projection",
        "layer_embeddings.norm": "model.per_layer_projection_norm",
    }
    defaults: ClassVar[dict[str, Any]] = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }

    drafts = ("NEXTN", *Decoder.drafts)
    """Its NEXTN is the assistant, which has a checkpoint of its own."""
    layer_embeddings: _LayerEmbeddings | None

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        config = config.with_defaults(**cls.defaults)
        config.choice("use_bidirectional_attention", ("vision",), "vision")
        attentions = _with_shared_caches(config, layer_attentions(config))
        decoder = replace(
            DecoderConfig.from_config(config, attentions[-1].rope),
            norms_results=True,
            embed_scale=config.integer("hidden_size") ** 0.5,
            logit_cap=config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None,
            reads_ids=config.integer("hidden_size_per_layer_input", minimum=0) > 0,
        )
        model = cls(decoder, [Gemma4Layer(config, decoder, attention, dtype) for attention in attentions], dtype)
        model.layer_embeddings = _LayerEmbeddings(config, decoder, dtype) if decoder.reads_ids else None
        return model

    def layer_inputs(self, ids: Int[Array, "batch tokens"], x: Array, ctx: Context) -> Sequence[Array] | None:
        return None if self.layer_embeddings is None else jnp.unstack(self.layer_embeddings(ids, x, ctx), axis=2)

    def values_per_token(self, groups: int) -> int:
        own = 0 if self.layer_embeddings is None else 2 * self.layer_embeddings.table.weight.shape[1]
        return super().values_per_token(groups) + own

    def ignores(self, tensor: str) -> bool:
        """Checkpoints keep the projections that a layer with a borrowed cache does not use."""
        if match := re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_", tensor):
            specs = self.cache_specs[int(match[1]) :][:1]
            return any(isinstance(spec, BorrowedSpec) for spec in specs)
        return super().ignores(tensor)


class Gemma4Text(Gemma4):
    """The text of a published model."""

    other_spellings = {r"^model\.language_model\.": "model."}

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        tied = config.flag("tie_word_embeddings", True)
        return super().from_config(config.section("text_config").with_values(tie_word_embeddings=tied), dtype)

    def ignores(self, tensor: str) -> bool:
        return bool(re.match(r"model\.(embed_)?(vision|audio)", tensor)) or super().ignores(tensor)

    def name_in_transformers(self, name: str) -> str:
        return name.replace("model.", "model.language_model.", 1)


class Gemma4WithImages(Gemma4Text):
    """Its tower for sound is not loaded."""

    tensor_names = {**Gemma4Text.tensor_names, **TOWER_NAMES}

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        model = super().from_config(config, dtype)
        whole = "use_bidirectional_attention" in config.section("text_config")
        if "vision_config" in config:
            model.vision = Gemma4ImageEncoder(config, model.config.hidden_size, dtype, whole=whole)
        return model

    def ignores(self, tensor: str) -> bool:
        return super().ignores(tensor) and (self.vision is None or "vision" not in tensor)


class Gemma4UnifiedText(Gemma4Text):
    defaults = Gemma4.defaults | {
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }


def layer_attentions(config: Settings) -> list[AttentionConfig]:
    """For each layer. As in transformers, the last one is global whatever the config says."""
    layers = config.integer("num_hidden_layers")
    kinds = config.by_layer("layer_types", (SLIDING, FULL), [SLIDING if (n + 1) % 6 else FULL for n in range(layers)])
    return [_attention(_of_layer(config, index, kind), kind) for index, kind in enumerate([*kinds[:-1], FULL])]


def _with_shared_caches(config: Settings, attentions: list[AttentionConfig]) -> list[AttentionConfig]:
    layers, kinds = len(attentions), [each.window is None for each in attentions]
    first = layers - config.integer("num_kv_shared_layers", 0, minimum=0)
    lenders = {kind: index for index, kind in enumerate(kinds[: max(first, 0)])}
    for index in range(max(first, 0), layers):
        lender = lenders.get(kinds[index])
        if lender is None or replace(attentions[lender], lends=False) != attentions[index]:
            raise config.refuse("num_kv_shared_layers", "few enough to leave an earlier layer like each of them")
        attentions[lender] = replace(attentions[lender], lends=True)
        attentions[index] = replace(attentions[index], lender=lender)
    return attentions


def _of_layer(config: Settings, index: int, kind: str) -> Settings:
    """With the layer's own heads. Newer configs list them layer by layer, under numbers with leading zeros."""
    if "per_layer_config" in config:
        table = config.section("per_layer_config")
        keys = [key for key in config.get("per_layer_config") if key.lstrip("0") == str(index).lstrip("0")]
        own = table.section(keys[0]) if keys else None
        if own and table.get(keys[0], {}).keys() - {"head_dim", "num_key_value_heads"}:
            raise table.refuse(keys[0], "an object with only head_dim and num_key_value_heads")
        sizes = {key: own.integer(key) for key in ("head_dim", "num_key_value_heads") if own and key in own}
        return config.with_values(**sizes)
    if kind == SLIDING:
        return config
    head_dim = config.integer("global_head_dim", 512)
    if head_dim % 2 or head_dim > MOST_DIMENSIONS:
        raise config.refuse("global_head_dim", f"an even number, up to {MOST_DIMENSIONS}")
    config = config.with_values(head_dim=head_dim)
    if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
        return config.with_values(num_key_value_heads=config.integer("num_global_key_value_heads"))
    return config


def _attention(config: Settings, kind: str) -> AttentionConfig:
    ropes = config.section("rope_parameters")
    if not isinstance(ropes.get(kind), dict):
        raise ropes.refuse(kind, "an object")
    config.expect(rope_scaling=None)
    attention = AttentionConfig.from_config(config.with_values(rope_parameters=ropes.get(kind)))
    if kind == SLIDING and attention.rope.regime(2**31):
        raise ropes.refuse(kind, "a rope that does not depend on the length")
    return replace(
        attention,
        window=config.integer("sliding_window") if kind == SLIDING else None,
        qk_norm_eps=config.number("rms_norm_eps", 1e-6),
        norms_values=True,
        keys_as_values=kind == FULL and config.flag("attention_k_eq_v", False),
        scale=1.0,
        always_causal=kind == FULL,
    )
