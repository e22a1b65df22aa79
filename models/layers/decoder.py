"""The decoder-only language model that every generative family is an instance of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.kernels.routing import NO_EXPERT
from jaxserve.models.config import Settings
from jaxserve.models.layers.context import CacheSpec, Context, LayerCache
from jaxserve.models.layers.edits import NO_EDITS, Edits
from jaxserve.models.layers.linear import Embedding, Linear
from jaxserve.models.layers.model import Model, TensorNames
from jaxserve.models.layers.moe import MoE
from jaxserve.models.layers.norm import RMSNorm
from jaxserve.models.layers.rope import Rope
from jaxserve.models.vision import ImageEncoder


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    num_layers: int
    norm_eps: float
    tied_head: bool
    rope: Rope
    draft_layers: int
    """NextN layers, which a checkpoint numbers after the model's own."""
    shares: int
    """The devices that split the vocabulary."""
    norm_offset: float = 0.0
    norms_results: bool = False
    """Each block's result is normalised too, before it joins the residual stream."""
    embed_scale: float = 1.0
    logit_cap: float | None = None

    @classmethod
    def from_config(cls, config: Settings, rope: Rope) -> "DecoderConfig":
        return cls(
            vocab_size=config.integer("vocab_size"),
            hidden_size=config.integer("hidden_size"),
            num_layers=config.integer("num_hidden_layers"),
            norm_eps=config.number("rms_norm_eps", 1e-6),
            tied_head=config.flag("tie_word_embeddings", False),
            rope=rope,
            draft_layers=config.integer("num_nextn_predict_layers", 0, minimum=0),
            shares=config.arrangement.shares,
        )

    def norm(self, dtype: DTypeLike) -> RMSNorm:
        return RMSNorm(self.hidden_size, self.norm_eps, dtype, offset=self.norm_offset)


class LayerOutput(NamedTuple):
    """What a layer gives besides the residual stream."""

    pool: Array | None
    """Or, if the context asks for them, the attention weights."""
    experts: Int[Array, "batch tokens top_k"] | None
    entering: Float[Array, "batch tokens hidden"] | None = None
    """The residual stream that entered the layer."""


class DecoderLayer(nnx.Module):
    """Attention, then a feed-forward block, each on a normalised copy of the residual stream."""

    def __init__(self, config: DecoderConfig, attention: Any, mlp: Any, dtype: DTypeLike) -> None:
        self.attention_norm = config.norm(dtype)
        self.attention = attention
        self.mlp_norm = config.norm(dtype)
        self.mlp = mlp
        self.after_attention = config.norm(dtype) if config.norms_results else None
        self.after_mlp = config.norm(dtype) if config.norms_results else None
        for path, module in nnx.iter_graph(self):
            if isinstance(module, Linear) and path[-1] != "router":
                module.role = ".".join(map(str, path))

    def __call__(
        self, x: Float[Array, "batch tokens hidden"], ctx: Context, attended: Array | None = None
    ) -> tuple[Array, LayerOutput]:
        """`attended` replaces the normalised stream as attention's input."""
        mixed, pool = self.attention(self.attention_norm(x) if attended is None else attended, ctx)
        x = x + (mixed if self.after_attention is None else self.after_attention(mixed))
        result = self.mlp(self.mlp_norm(x), ctx)
        update, experts = result if isinstance(self.mlp, MoE) else (result, None)
        return x + (update if self.after_mlp is None else self.after_mlp(update)), LayerOutput(pool, experts)


type LayerMaker = Callable[[bool], DecoderLayer]
"""Makes one of a family's layers: with experts, or dense."""


@jax.jit  # Layers of one kind are then traced and lowered once, not once each.
def _run_layer(layer: DecoderLayer, x: Array, ctx: Context, attended: Array | None) -> tuple[Array, LayerOutput]:
    return (jax.checkpoint(type(layer).__call__) if ctx.remat else type(layer).__call__)(layer, x, ctx, attended)


@dataclass(frozen=True)
class Origin:
    """All are equal, so that a model and its fine-tune have one tree structure, and can be mapped over together."""

    config_json: str = field(compare=False, repr=False)


class LayerStack(Model):
    """What a decoder and a draft have in common."""

    origin: Origin

    @property
    def config_json(self) -> str:
        """The `config.json` that it was built from, which a new draft's starts as."""
        return self.origin.config_json

    def __init__(self, config: DecoderConfig, layers: Sequence[DecoderLayer]) -> None:
        self.config = config
        self.layers = nnx.List(layers)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [layer.attention.cache_spec for layer in self.layers]

    @property
    def experts_per_token(self) -> int:
        """0 for a dense model."""
        return max((layer.mlp.routing.top_k for layer in self.layers if isinstance(layer.mlp, MoE)), default=0)

    def values_per_token(self, groups: int) -> int:
        """About the most activations that a device has at one time, for each token of its group."""

        def on_one_device(block: Any) -> int:  # Experts take the tokens of all groups.
            whole = block.values_per_token
            return whole * groups if isinstance(block, MoE) else whole // self.config.shares

        blocks = [block for layer in self.layers for block in (layer.attention, layer.mlp)]
        return max(map(on_one_device, blocks)) + 4 * self.config.hidden_size

    @staticmethod
    def hidden_states(final: Array, outputs: Sequence[LayerOutput]) -> list[Any]:
        return [*(output.entering for output in outputs), final]

    def routed_experts(self, outputs: Sequence[LayerOutput]) -> Int[Array, "batch tokens layers top_k"] | None:
        """-1 in dense layers."""
        if (sparse := next((output.experts for output in outputs if output.experts is not None), None)) is None:
            return None
        dense = jnp.full_like(sparse, NO_EXPERT)
        return jnp.stack([dense if output.experts is None else output.experts for output in outputs], axis=2)

    def run_layers(
        self,
        x: Array,
        ctx: Context,
        caches: Sequence[LayerCache] | None,
        attended: Array | None = None,
        edits: Edits = NO_EDITS,
    ) -> tuple[Float[Array, "batch tokens hidden"], list[LayerOutput]]:
        """`attended` is for the first layer."""
        outputs = []
        for index, layer in enumerate(self.layers):
            own = ctx.for_layer(caches[index] if caches else None, edits.lora[index] if edits.lora else None)
            x = edits.steered(index, x)
            leaving, output = _run_layer(layer, x, own, None if index else attended)
            outputs.append(output._replace(entering=x))
            x = leaving
        return x, outputs


class Decoder(LayerStack):
    """A family subclasses this with `from_config` and with the names of its tensors where they are not Llama's."""

    tensor_names: ClassVar[TensorNames] = {
        "embed": "model.embed_tokens",
        "layers.*.attention_norm": "model.layers.*.input_layernorm",
        "layers.*.attention.qkv": tuple(f"model.layers.*.self_attn.{part}_proj" for part in "qkv"),
        "layers.*.attention.q_norm": "model.layers.*.self_attn.q_norm",
        "layers.*.attention.k_norm": "model.layers.*.self_attn.k_norm",
        "layers.*.attention.cache_scales": "model.layers.*.cache_scales",  # Made by the loader.
        "layers.*.attention.out": "model.layers.*.self_attn.o_proj",
        "layers.*.mlp.gate_up": ("model.layers.*.mlp.gate_proj", "model.layers.*.mlp.up_proj"),
        "layers.*.mlp.down": "model.layers.*.mlp.down_proj",
        "layers.*.mlp_norm": "model.layers.*.post_attention_layernorm",
        "norm": "model.norm",
        "head": "lm_head",
    }

    def __init__(self, config: DecoderConfig, layers: Sequence[DecoderLayer], dtype: DTypeLike) -> None:
        super().__init__(config, layers)
        table = (config.vocab_size, config.hidden_size, dtype)
        head_std = config.hidden_size**-0.5
        self.embed = Embedding(
            *table, std=head_std if config.tied_head else 1.0, shares=config.shares, scale=config.embed_scale
        )
        self.norm = config.norm(dtype)
        self.head = None if config.tied_head else Embedding(*table, std=head_std, shares=config.shares)
        self.vision: ImageEncoder | None = nnx.data(None)

    def ignores(self, tensor: str) -> bool:
        drafts = range(self.config.num_layers, self.config.num_layers + self.config.draft_layers)
        return tensor.endswith("rotary_emb.inv_freq") or any(tensor.startswith(f"model.layers.{n}.") for n in drafts)

    @property
    def dtype(self) -> Any:
        return self.embed.weight.dtype

    @property
    def output_table(self) -> Embedding:
        return self.embed if self.head is None else self.head

    def __call__(
        self,
        x: Float[Array, "batch tokens hidden"],
        ctx: Context,
        caches: Sequence[LayerCache] | None = None,
        edits: Edits = NO_EDITS,
    ) -> tuple[Float[Array, "batch tokens hidden"], list[LayerOutput]]:
        """From embeddings to the final, normalised hidden states. Also returns each layer's other output."""
        x, outputs = self.run_layers(x, ctx, caches, edits=edits)
        return edits.steered(len(outputs), self.norm(x)), outputs

    def unembed(self, h: Float[Array, "*any hidden"], norm: bool = True) -> Float[Array, "*any vocab"]:
        """float32 logits for hidden states. The last hidden state is already normalised: pass `norm=False` for it."""
        logits = self.output_table.logits(self.norm(h) if norm else h)
        return logits if (cap := self.config.logit_cap) is None else cap * jax.nn.tanh(logits / cap)
