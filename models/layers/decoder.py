"""The decoder-only language model that every generative family is an instance of."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.errors import InvalidArgumentError
from jaxserve.kernels.matmul import added_up
from jaxserve.kernels.ops import Need
from jaxserve.kernels.routing import NO_EXPERT
from jaxserve.models.config import Settings
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import (
    BorrowedSpec,
    CacheArrays,
    CacheSpecs,
    CacheViews,
    Captures,
    FeedForward,
    FeedForwardOutput,
    Lent,
    Mixer,
    MixerOutput,
)
from jaxserve.models.layers.edits import NO_EDITS, Edits
from jaxserve.models.layers.image_encoder import ImageEncoder
from jaxserve.models.layers.linear import Embedding, Linear
from jaxserve.models.layers.model import Model, Origin, TensorNames
from jaxserve.models.layers.norm import RMSNorm
from jaxserve.models.layers.rope import Rope
from jaxserve.models.sites import LOGITS, Records, Sites, Taps

type Path = tuple[Any, ...]
type OwnWeights = dict[Path, Array]
"""An adapter's replacements for some parameters."""
EMBED, HEAD = ("embed", "weight"), ("head", "weight")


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
    residual_scale: float = 1.0
    """Multiplies each block's result."""
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    reads_ids: bool = False
    """Its layers look the tokens up too, so embeddings cannot stand in for a prompt."""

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

    def check_takes_embeds(self) -> None:
        if self.reads_ids:
            raise InvalidArgumentError(
                "input_embeds cannot stand in for this model's prompt: every layer has embeddings of its own, which "
                "it looks up by the tokens' ids. Pass text or ids."
            )

    def norm(self, dtype: DTypeLike) -> RMSNorm:
        return RMSNorm(self.hidden_size, self.norm_eps, dtype, offset=self.norm_offset)


class LayerOutput(NamedTuple):
    stream: Float[Array, "batch tokens hidden"]
    cache: CacheArrays | None
    captures: Captures
    normed: Float[Array, "batch tokens hidden"] | None = None
    """The stream through the `next_norm`, if the layer was given one."""


class StackOutput(NamedTuple):
    """What a decoder or a draft gives. Both lists have an entry for each layer."""

    hidden: Float[Array, "batch tokens hidden"]
    caches: list[CacheArrays | None]
    captures: list[Captures]

    def hidden_states(self) -> list[Float[Array, "batch tokens hidden"]]:
        """Numbered as in transformers: n enters layer n, and the last is `hidden`."""
        return [*(layer["entering"] for layer in self.captures), self.hidden]

    def records(self) -> Records:
        return {key: value for layer in self.captures for key, value in layer["records"].items()}

    def routed_experts(self) -> Int[Array, "batch tokens layers top_k"] | None:
        """-1 in dense layers, and None for a dense model."""
        if not (routed := [layer["routed_experts"] for layer in self.captures if "routed_experts" in layer]):
            return None
        dense = jnp.full_like(routed[0], NO_EXPERT)
        return jnp.stack([layer.get("routed_experts", dense) for layer in self.captures], axis=2)


class DecoderLayer(nnx.Module):
    """A mixer, then a feed-forward block, each on a normalised copy of the residual stream."""

    def __init__(self, config: DecoderConfig, attention: Mixer, mlp: FeedForward, dtype: DTypeLike) -> None:
        self.attention_norm = config.norm(dtype)
        self.attention = attention
        self.mlp_norm = config.norm(dtype)
        self.mlp = mlp
        self.after_attention = config.norm(dtype) if config.norms_results else None
        self.after_mlp = config.norm(dtype) if config.norms_results else None
        self.residual_scale = config.residual_scale
        self.needs = (Need.of("add_norm"), Need.of("dense"), Need.of("add_low_rank"))
        for path, module in nnx.iter_graph(self):
            if isinstance(module, Linear):
                module.role = ".".join(map(str, path))

    def __call__(
        self,
        x: Float[Array, "batch tokens hidden"],
        ctx: Context,
        cache: CacheViews | None = None,
        mixer_input: Array | None = None,
        next_norm: RMSNorm | None = None,
    ) -> LayerOutput:
        """`mixer_input` takes the place of the normalised stream."""
        mixed = self.attention(self.attention_norm(x) if mixer_input is None else mixer_input, ctx, cache)
        x, normed = self.mlp_norm.after_adding(x, self._to_add(mixed, "attention", self.after_attention, ctx), ctx)
        fed = self.feed_forward(normed, x, ctx)
        parts, captures = self._to_add(fed, "mlp", self.after_mlp, ctx), mixed.captures | fed.captures
        if next_norm is None:
            return LayerOutput(x + added_up(parts), mixed.cache, captures)
        x, normed = next_norm.after_adding(x, parts, ctx)
        return LayerOutput(x, mixed.cache, captures, normed)

    def feed_forward(self, normed: Array, stream: Array, ctx: Context) -> FeedForwardOutput:
        return self.mlp(normed, ctx)

    def _to_add(
        self, output: MixerOutput | FeedForwardOutput, site: str, norm: RMSNorm | None, ctx: Context
    ) -> Float[Array, "parts batch tokens hidden"]:
        result = ctx.at(site, output.result)
        result = result if norm is None else norm(result)
        if self.residual_scale != 1:
            result = (result.astype(jnp.float32) * self.residual_scale).astype(result.dtype)
        return output.parts if result is output.result and output.parts is not None else result[None]


@jax.jit  # Layers of one kind are then traced and lowered once, not once each.
def _run_layer(layer: DecoderLayer, x: Array, ctx: Context, *rest: Any) -> LayerOutput:
    call = jax.checkpoint(type(layer).__call__) if ctx.remat else type(layer).__call__
    return call(layer, x, ctx, *rest)


def _run_tapped(taps: Taps, prefix: str, layer: DecoderLayer, x: Array, ctx: Context, *rest: Any) -> LayerOutput:
    """Not under a `jit` of its own, whose cache could not see what a hook closes over."""

    def call(layer: DecoderLayer, x: Array, ctx: Context, *rest: Any) -> LayerOutput:
        records: Records = {}
        output = layer(x, replace(ctx, tap=lambda site, value: taps.at(prefix + site, value, records)), *rest)
        return output._replace(captures=output.captures | {"records": records})

    return (jax.checkpoint(call) if ctx.remat else call)(layer, x, ctx, *rest)


class LayerStack(Model):
    """What a decoder and a draft have in common."""

    @property
    def config_json(self) -> str:
        """The `config.json` that it was built from, which a new draft's starts as."""
        return self.origin.config_json

    def __init__(self, config: DecoderConfig, layers: Sequence[DecoderLayer]) -> None:
        self.config, self.origin = config, Origin()  # Its own from the start, so that loading keeps its structure.
        self.layers = nnx.List(layers)

    @property
    def cache_specs(self) -> list[CacheSpecs]:
        """A tree for each layer."""
        return [layer.attention.cache_spec for layer in self.layers]

    @property
    def experts_per_token(self) -> int:
        """0 for a dense model."""
        return max(layer.mlp.experts_per_token for layer in self.layers)

    def values_per_token(self, groups: int) -> int:
        """About the most activations that a device has at one time, for each token of its group."""
        blocks = [block for layer in self.layers for block in (layer.attention, layer.mlp)]
        most = max(block.values_per_token(shares=self.config.shares, groups=groups) for block in blocks)
        return most + 4 * self.config.hidden_size

    def run_layers(
        self,
        x: Array,
        ctx: Context,
        caches: Sequence[CacheViews] | None,
        *,
        first_mixer_input: Array | None = None,
        layer_inputs: Sequence[Array] | None = None,
        edits: Edits = NO_EDITS,
        final_norm: RMSNorm | None = None,
    ) -> StackOutput:
        """Its `hidden` is the residual stream that leaves the last layer, through any `final_norm`.

        With a kernel for it, each layer normalises the stream for the next. That is dropped if an edit comes between.
        """
        norms = [*(layer.attention_norm for layer in self.layers[1:]), final_norm]
        hands_on = "add_norm" in ctx.ops.tuned and final_norm is not None
        updated, normed, left = [], first_mixer_input, x
        captures: list[Captures] = []
        for index, layer in enumerate(self.layers):
            lora, cache = edits.lora[index] if edits.lora else None, caches[index] if caches else None
            own = replace(ctx, lora=lora, layer_input=layer_inputs[index] if layer_inputs else None)
            if isinstance(spec := layer.attention.cache_spec, BorrowedSpec) and not isinstance(cache, Lent):
                cache = captures[spec.layer]["lent"]
            if edits.routed_experts is not None and layer.mlp.experts_per_token:
                own = replace(own, routed_experts=edits.routed_experts[:, :, index])
            prefix, records = f"layers.{index}.", dict[str, Array]()
            x = edits.taps.at(f"{prefix}input", edits.steered(index, x), records)
            run = functools.partial(_run_tapped, edits.taps, prefix) if edits.taps.touches(prefix) else _run_layer
            if hands_on and (normed is None or x is not left):
                normed = layer.attention_norm.as_after_adding(x, ctx)
            output = run(layer, x, own, cache, normed, norms[index] if hands_on else None)
            ctx = replace(ctx, selected=output.captures.get("selected", ctx.selected))
            updated.append(output.cache)
            captures.append(output.captures | {"entering": x, "records": records | output.captures.get("records", {})})
            left, normed = output.stream, output.normed
            x = left + edits.added[index] if index < len(edits.added) else left
        if final_norm is not None:
            x = final_norm.as_after_adding(x, ctx) if normed is None or x is not left else normed
        return StackOutput(x, updated, captures)


class Decoder(LayerStack):
    """A family subclasses this with `from_config` and with the names of its tensors where they are not Llama's."""

    tensor_names: ClassVar[TensorNames] = {
        "embed": "model.embed_tokens",
        "layers.*.attention_norm": "model.layers.*.input_layernorm",
        "layers.*.attention.qkv": tuple(f"model.layers.*.self_attn.{part}_proj" for part in "qkv"),
        "layers.*.attention.q_norm": "model.layers.*.self_attn.q_norm",
        "layers.*.attention.k_norm": "model.layers.*.self_attn.k_norm",
        "layers.*.attention.cache_scales": "model.layers.*.cache_scales",  # Made by the loader.
        "layers.*.attention.sinks": "model.layers.*.self_attn.sinks",
        "layers.*.attention.out": "model.layers.*.self_attn.o_proj",
        "layers.*.mlp.gate_up": ("model.layers.*.mlp.gate_proj", "model.layers.*.mlp.up_proj"),
        "layers.*.mlp.down": "model.layers.*.mlp.down_proj",
        "layers.*.mlp_norm": "model.layers.*.post_attention_layernorm",
        "norm": "model.norm",
        "head": "lm_head",
    }
    headless: ClassVar[bool] = False
    """It was saved without a head, so its logits mean nothing."""
    drafts: ClassVar[tuple[str, ...]] = ("EAGLE3", "DFLASH")
    """The values of `speculative_algorithm` whose draft models fit it. NGRAM needs none, so any decoder takes that."""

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

    def layer_inputs(self, ids: Int[Array, "batch tokens"], x: Array, ctx: Context) -> Sequence[Array] | None:
        """Each layer's `Context.layer_input`, from the ids and their embeddings. An image's ids are negative."""
        return None

    @property
    def dtype(self) -> Any:
        return self.embed.weight.dtype

    @property
    def sites(self) -> Sites:
        """The places that `capture` and `hooks` can name, each with the type of its value for one token."""
        stream, sites = (self.config.hidden_size,), {}
        for index, layer in enumerate(self.layers):
            mixer, mlp = (getattr(block, "sites", {}) for block in (layer.attention, layer.mlp))
            for name, shape in {"input": stream, **mixer, "attention": stream, **mlp, "mlp": stream}.items():
                dtype = jnp.float32 if name == "router" else self.dtype
                sites[f"layers.{index}.{name}"] = jax.ShapeDtypeStruct(shape, dtype)
        return sites | ({} if self.headless else {LOGITS: jax.ShapeDtypeStruct((self.config.vocab_size,), jnp.float32)})

    @property
    def stream_norms(self) -> set[Path]:
        """The weights of the norms of the stream and of blocks' results. These may have a row for each token."""
        own = ("attention_norm", "mlp_norm", "after_attention", "after_mlp")
        paths = ((n, name) for n, layer in enumerate(self.layers) for name in own if getattr(layer, name) is not None)
        return {("norm", "weight"), *(("layers", *path, "weight") for path in paths)}

    def with_weights(self, weights: OwnWeights) -> Self:
        """A copy with these in place of its own. A tied head keeps the old table, unless it is given one."""
        if not weights:
            return self
        model = jax.tree.map(lambda array: array, self)
        if model.head is None and weights.keys() & {EMBED, HEAD}:
            model.head = nnx.data(jax.tree.map(lambda array: array, self.embed))
        for path, weight in weights.items():
            param: Any = functools.reduce(
                lambda at, step: at[step] if isinstance(step, int) else getattr(at, step), path, model
            )
            param.set_value(weight)
        return model

    @property
    def output_table(self) -> Embedding:
        return self.embed if self.head is None else self.head

    def __call__(
        self,
        x: Float[Array, "batch tokens hidden"],
        ctx: Context,
        caches: Sequence[CacheViews] | None = None,
        edits: Edits = NO_EDITS,
        ids: Int[Array, "batch tokens"] | None = None,
    ) -> StackOutput:
        """From embeddings to the final, normalised hidden states. Only a model that `reads_ids` needs those."""
        inputs = None if ids is None else self.layer_inputs(ids, x, ctx)
        output = self.run_layers(x, ctx, caches, layer_inputs=inputs, edits=edits, final_norm=self.norm)
        return output._replace(hidden=edits.steered(len(self.layers), output.hidden))

    def unembed(self, h: Float[Array, "*any hidden"], norm: bool = True) -> Float[Array, "*any vocab"]:
        """float32 logits for hidden states. The last hidden state is already normalised: pass `norm=False` for it."""
        return self.scaled_logits(self.output_table.logits(self.norm(h) if norm else h))

    def scaled_logits(self, products: Array) -> Array:
        """From the products with rows of the head."""
        logits = products / self.config.logit_divisor
        return logits if (cap := self.config.logit_cap) is None else cap * jax.nn.tanh(logits / cap)


class LayerMaker(Protocol):
    def __call__(self, *, sparse: bool, number: int | None = None) -> DecoderLayer:
        """One of a family's layers: with experts, or dense. A draft's has no number."""


class DecoderWithNextN(Decoder):
    """A family whose checkpoints can have a NextN layer, which is one more of its own layers with experts."""

    drafts = ("NEXTN", *Decoder.drafts)
    nextn_key: ClassVar[str] = "num_nextn_predict_layers"
    nextn_names: ClassVar[dict[str, str]] = {
        "layer": "model.layers.*",
        "embed_norm": "model.layers.*.enorm",
        "state_norm": "model.layers.*.hnorm",
        "join": "model.layers.*.eh_proj",
        "norm": "model.layers.*.shared_head.norm",
        "embed": "model.layers.*.embed_tokens",
        "head": "model.layers.*.shared_head.head",
    }
    """The prefixes of that layer and of the modules around it. `*` is the number after the model's last layer."""
    text_section: ClassVar[str | None] = None
    """The key of the config that holds the decoder's settings, if they are not at its top."""

    @classmethod
    def blocks(cls, config: Settings, dtype: DTypeLike) -> tuple[DecoderConfig, LayerMaker]:
        """What both the model and its NextN layer are built from."""
        raise NotImplementedError
