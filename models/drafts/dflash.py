"""DFlash, which guesses a whole block of tokens in one pass, and DFlash 2, which ties those guesses to each other."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.api.options import MAX_DRAFTS
from jaxserve.errors import CheckpointError
from jaxserve.models.config import Settings
from jaxserve.models.decoders.qwen.plain import Qwen3
from jaxserve.models.drafts.base import BARE_NAMES, Draft, check_fit
from jaxserve.models.layers.attention import Attention, layer_windows
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheArrays, CacheViews
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, DecoderLayer, LayerOutput, StackOutput
from jaxserve.models.layers.linear import Embedding, Linear
from jaxserve.models.layers.params import declare

type Choose = Callable[[Array | int, Array, Array], Array]
"""From a draft's number, logits and the ids that those are for, to the draft."""


class DFlash(Draft):
    """Qwen3 layers over the newest token and a run of masks. For the text before, each reads the target's states."""

    tensor_names = {**BARE_NAMES, "context_norm": "hidden_norm"}
    other_spellings = {r"^model\.": ""}

    def __init__(self, config: Settings, dtype: DTypeLike, target: DecoderConfig) -> None:
        config = config.with_defaults(**Qwen3.defaults)
        attention, own = Qwen3.attention_config(config), functools.partial(_section_with, config)
        decoder, layers = Qwen3.decoder_config(config, attention.rope), []
        check_fit(decoder, target, decoder.hidden_size)
        self.block_size = own("block_size").integer("block_size", 16, minimum=2)
        slides = layer_windows(config, 1, [False] * decoder.num_layers)
        for index, window in enumerate(Qwen3.windows(config, decoder.num_layers)):
            if window is not None and window < self.block_size:
                raise config.refuse("sliding_window", f"at least block_size ({self.block_size})")
            causal = config.flag("is_causal", slides[index] is not None)
            mixer = Attention(replace(attention, window=window, always_causal=causal), dtype)
            layers.append(self._layer(config, decoder, mixer, Qwen3.feed_forward(config, index, dtype), dtype))
        super().__init__(decoder, layers, target, _captures(config, len(layers), target.num_layers))
        self.state_size, self.most_drafts = 0, min(self.block_size - 1, MAX_DRAFTS)
        self.fc = Linear({"_features": self.feature_size}, {"embed": decoder.hidden_size}, dtype, quantizable=False)
        self.context_norm, self.norm = decoder.norm(dtype), decoder.norm(dtype)
        self.mask_id = own("mask_token_id").integer("mask_token_id", minimum=0)
        if self.mask_id >= target.vocab_size:
            raise own("mask_token_id").refuse("mask_token_id", f"one of the target's {target.vocab_size} tokens")
        self.embed_scale = own("input_embedding_scale").number("input_embedding_scale", 1.0)
        self.logit_scale = own("output_multiplier").number("output_multiplier", 1.0)
        self.logit_cap = own("final_logit_softcapping").number("final_logit_softcapping", 0, allow_zero=True)

    @staticmethod
    def _layer(config: Settings, *parts: Any) -> DecoderLayer:
        return DecoderLayer(*parts)

    def store(self, features: Array, ctx: Context, caches: Sequence[CacheViews]) -> list[CacheArrays]:
        """Every layer's keys and values come from the same states. The rest of its attention is never computed."""
        states = self.context_norm(self.fc(features, ctx))
        return [layer.attention(states, ctx, cache).cache for layer, cache in zip(self.layers, caches, strict=True)]

    def run_blocks(
        self, target: Decoder, ids: Array, index: Int[Array, "batch tokens"], ctx: Context, caches: Sequence[CacheViews]
    ) -> StackOutput:
        """`index` is each token's in its block. Only the first of a block keeps its id."""
        x = self.embedded(target, jnp.where(index == 0, ids, self.mask_id)) * self.embed_scale
        return self.run_layers(x, ctx, caches, layer_inputs=[index[..., None]] * len(self.layers), final_norm=self.norm)

    def logits(self, target: Decoder, state: Array) -> Array:
        logits = (target.output_table if self.head is None else self.head).logits(state) * self.logit_scale
        return self.logit_cap * jnp.tanh(logits / self.logit_cap) if self.logit_cap else logits

    def guesses(
        self, target: Decoder, hidden: Float[Array, "batch rows drafts hidden"], newest: Array, choose: Choose
    ) -> Int[Array, "batch rows drafts"]:
        """From the results at the masks."""
        logits, ids = self.candidates(target, hidden)
        return jax.vmap(choose, (0, 2, None), 2)(jnp.arange(hidden.shape[2]), logits, ids)


class _Convolutions(nnx.Module):
    """Two short causal ones within a block: before a sublayer, and after it. Its input sets a part of both's taps."""

    def __init__(self, config: Settings, width: int, dtype: DTypeLike) -> None:
        taps, size = (_section_with(config, key).integer(key) for key in ("conv_kernel_size", "conv_group_size"))
        if width % size:
            raise _section_with(config, "conv_group_size").refuse("conv_group_size", f"a divisor of {width}")
        self.taps = declare((2, taps, width), dtype, (None, None, None), std=0.5)
        self.varying = Linear({"embed": width}, {"_both": 2, "_taps": taps, "_groups": width // size}, dtype)

    def __call__(self, x: Array, ctx: Context) -> tuple[Array, Callable[[Array], Array]]:
        """The first one's result, and the second one."""
        varying = self.varying(x, ctx).astype(jnp.float32)
        taps = self.taps[...] + jnp.repeat(varying, x.shape[-1] // varying.shape[-1], axis=-1)

        def convolve(which: int, values: Array) -> Array:
            assert ctx.layer_input is not None
            earlier = [jnp.where(ctx.layer_input >= n, jnp.roll(values, n, 1), 0) for n in range(taps.shape[3])]
            return (taps[:, :, which] * jnp.stack(earlier, 2)).sum(2).astype(values.dtype)

        return convolve(0, x), functools.partial(convolve, 1)


class _ConvolvingLayer(DecoderLayer):
    def __init__(self, config: Settings, decoder: DecoderConfig, attention: Any, mlp: Any, dtype: DTypeLike) -> None:
        self.around_attention, self.around_mlp = (_Convolutions(config, decoder.hidden_size, dtype) for _ in range(2))
        super().__init__(decoder, attention, mlp, dtype)

    def __call__(
        self, x: Array, ctx: Context, cache: Any = None, mixer_input: Array | None = None, next_norm: Any = None
    ) -> LayerOutput:
        normed, after = self.around_attention(self.attention_norm(x), ctx)
        mixed = self.attention(normed, ctx, cache)
        x += after(mixed.result)
        normed, after = self.around_mlp(self.mlp_norm(x), ctx)
        return LayerOutput(x + after(self.mlp(normed, ctx).result), mixed.cache, {})


class DFlash2(DFlash):
    """Each of a mask's likeliest tokens also scores by how well it follows the guess before."""

    tensor_names = {
        **DFlash.tensor_names,
        **{
            f"layers.*.around_{block}.{ours}": f"layers.*.{block}_conv.{theirs}"
            for block in ("attention", "mlp")
            for ours, theirs in (("taps", "base_kernel"), ("varying", "kernel_projection"))
        },
        "as_earlier": "candidate_selector.predecessor_codebook",
        "as_later": "candidate_selector.successor_codebook",
        "link": "candidate_selector.hidden_projection",
    }
    other_spellings = {**DFlash.other_spellings, r"_codebook$": "_codebook.weight"}

    def __init__(self, config: Settings, dtype: DTypeLike, target: DecoderConfig) -> None:
        super().__init__(config, dtype, target)
        rank, most = (_section_with(config, key).integer(key) for key in ("selector_rank", "selector_top_k"))
        self.top_k, table = min(most, target.vocab_size), (target.vocab_size, rank, dtype)
        self.as_earlier, self.as_later = (Embedding(*table, std=rank**-0.25) for _ in range(2))
        self.link = Embedding(rank, self.config.hidden_size, dtype, std=self.config.hidden_size**-0.5)

    @staticmethod
    def _layer(config: Settings, *parts: Any) -> DecoderLayer:
        return _ConvolvingLayer(config, *parts)

    def guesses(self, target: Decoder, hidden: Array, newest: Array, choose: Choose) -> Array:
        (logits, ids), links = jax.lax.top_k(self.logits(target, hidden), self.top_k), self.link.logits(hidden)
        drafts = [newest]
        for step in range(hidden.shape[2]):
            wanted = (self.as_earlier(drafts[-1]) * links[:, :, step])[:, :, None]
            scores = logits[:, :, step] + (wanted * self.as_later(ids[:, :, step])).sum(-1)
            drafts.append(choose(step, scores, ids[:, :, step]))
        return jnp.stack(drafts[1:], -1)


def _section_with(config: Settings, key: str) -> Settings:
    """A draft's own keys are in `dflash_config`, or else at the top."""
    return section if key in (section := config.section("dflash_config")) or key not in config else config


def _captures(config: Settings, layers: int, target_layers: int) -> tuple[int, ...]:
    """The config names the target's layers by their outputs. By default there is one for each of the draft's."""
    if (made_for := config.integer("num_target_layers", target_layers)) != target_layers:
        raise CheckpointError(
            f"It does not fit the target: it was made for one of {made_for} layers, and this has {target_layers}. "
            "Use a draft that was trained for this model."
        )
    spread = [round(1 + n * (made_for - 4) / (layers - 1)) for n in range(layers)] if layers > 1 else [made_for // 2]
    section = _section_with(config, "target_layer_ids")
    ids = section.get("target_layer_ids", spread)
    if not (isinstance(ids, list) and ids and all(type(each) is int and 0 <= each < made_for for each in ids)):
        raise section.refuse("target_layer_ids", f"a list of the target's layers, from 0 to {made_for - 1}")
    return tuple(layer + 1 for layer in ids)
