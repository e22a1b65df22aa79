"""Grouped-query attention."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.attention import dense_attention
from jaxserve.kernels.ops import Need
from jaxserve.kernels.quantized import as_cached
from jaxserve.models.config import Settings
from jaxserve.models.layers.context import CacheSpec, Context
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.norm import RMSNorm
from jaxserve.models.layers.params import cache_scales
from jaxserve.models.layers.rope import Rope
from jaxserve.sharding.attention import store_and_attend


@dataclass(frozen=True)
class AttentionConfig:
    hidden_size: int
    kv_heads: int
    group: int
    """Query heads for each KV head."""
    head_dim: int
    rope: Rope
    bias: bool = False
    window: int | None = None
    kv_copies: int = 1
    """With fewer KV heads than devices, each becomes this many, which share its queries. `kv_heads` counts them all."""
    qk_norm_eps: float | None = None
    """If given, each head's query and key are normalised before the rotation."""
    norm_offset: float = 0.0
    fp8_cache: bool = False
    scale: float | None = None
    """Of the scores. By default, one over the root of the head size."""
    input_size: int | None = None
    """Where the input is not as wide as the result."""

    @classmethod
    def from_config(cls, config: Settings) -> "AttentionConfig":
        hidden_size, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        kv_heads = config.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.refuse("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
        head_dim = config.integer("head_dim", hidden_size // heads)
        rope = Rope.from_config(config, head_dim)
        copies = math.lcm(kv_heads, config.arrangement.shares) // kv_heads
        bias = config.flag("attention_bias", False)
        return cls(
            hidden_size,
            kv_heads * copies,
            heads // kv_heads // copies,
            head_dim,
            rope,
            bias,
            kv_copies=copies,
            fp8_cache=config.arrangement.fp8_cache,
        )


class Attention(nnx.Module):
    def __init__(self, config: AttentionConfig, dtype: DTypeLike) -> None:
        self.config = config
        self.heads = config.kv_heads * config.group
        self.cache_spec = CacheSpec(
            (config.kv_heads, 2, config.head_dim), ("heads", None, None), config.window, config.fp8_cache
        )
        self.cache_scales = cache_scales(config.fp8_cache)
        stores = () if config.fp8_cache else (Need.of("store_heads"),)
        self.needs = (Need.of("paged_attention", head_dim=config.head_dim), *stores)
        hidden = {"embed": config.hidden_size}
        # Each KV head sits beside its own queries, so splitting the heads over devices moves no data.
        fused = {"heads": config.kv_heads, "_role": config.group + 2, "_dim": config.head_dim}
        parts, copies = ("_role", (config.group, 1, 1)), (1, config.kv_copies, config.kv_copies)
        inputs = {"embed": config.input_size or config.hidden_size}
        self.qkv = Linear(inputs, fused, dtype, bias=config.bias, parts=parts, copies=copies)
        self.out = Linear({**fused, "_role": config.group}, hidden, dtype, bias=config.bias)
        self.values_per_token = 2 * math.prod(fused.values())
        if config.qk_norm_eps is not None:
            self.q_norm = RMSNorm(config.head_dim, config.qk_norm_eps, dtype, offset=config.norm_offset)
            self.k_norm = RMSNorm(config.head_dim, config.qk_norm_eps, dtype, offset=config.norm_offset)

    def __call__(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> tuple[Array, Array | None]:
        """Returns the result and, when there is a cache, the updated pool."""
        config, scale = self.config, self.config.scale or self.config.head_dim**-0.5
        qkv = self.qkv(x, ctx)
        if config.qk_norm_eps is not None:
            q, k, v = jnp.split(qkv, [config.group, config.group + 1], axis=3)
            qkv = jnp.concatenate((self.q_norm(q), self.k_norm(k), v), axis=3)
        rotation, interleaved = config.rope.rotation(ctx), config.rope.interleaved
        if (cache := ctx.cache) is None or ctx.layout is None:
            q, k, v = rotation.of(qkv[:, :, :, :-2], interleaved), qkv[:, :, :, -2], qkv[:, :, :, -1]
            k = rotation.of(k, interleaved)
            if self.cache_scales is not None:
                k, v = as_cached(k, self.cache_scales[0]), as_cached(v, self.cache_scales[1])
            mixed, maps = dense_attention(
                q, k, v, ctx.positions, ctx.present, ctx.last_visible, scale=scale, window=config.window
            )
            return self.out(mixed, ctx), maps if ctx.maps else None
        scales = None if self.cache_scales is None else self.cache_scales[...]
        step = (ctx.layout, ctx.ops, qkv, rotation, cache.pool, cache.batch, scales)
        mixed, pool = store_and_attend(*step, interleaved=interleaved, scale=scale, window=config.window)
        return self.out(mixed, ctx), pool
