"""Grouped-query attention."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.attention.causal import dense_attention
from jaxserve.kernels.ops import Need
from jaxserve.kernels.quantized import as_cached
from jaxserve.kernels.store import Norm, rms_norm
from jaxserve.models.config import Settings
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import BorrowedSpec, Captures, Lent, MixerOutput, PagedSpec, PagedView
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.norm import RMSNorm
from jaxserve.models.layers.params import cache_scales, declare, value_of
from jaxserve.models.layers.rope import Rope
from jaxserve.sharding.attention import store_and_attend

SLIDING, FULL = "sliding_attention", "full_attention"
"""The entries of a config's `layer_types`."""


@dataclass(frozen=True)
class AttentionConfig:
    hidden_size: int
    kv_heads: int
    group: int
    """Query heads for each KV head."""
    head_dim: int
    rope: Rope
    qkv_bias: bool = False
    out_bias: bool = False
    window: int | None = None
    kv_copies: int = 1
    """With fewer KV heads than devices, each becomes this many, which share its queries. `kv_heads` counts them all."""
    qk_norm_eps: float | None = None
    """If given, each head's query and key are normalised before the rotation."""
    norms_span_heads: bool = False
    """Those norms are over all heads together."""
    query_growth: tuple[float, int] | None = None
    """A gain and a length: a query is multiplied by 1 + gain * ln(1 + position // length)."""
    norm_offset: float = 0.0
    fp8_cache: bool = False
    scale: float | None = None
    """Of the scores. By default, one over the root of the head size."""
    input_size: int | None = None
    """Where the input is not as wide as the result."""
    sinks: bool = False
    """Each head has a trained score that takes a share of every softmax."""
    norms_values: bool = False
    """Values are normalised as keys are, but without weights."""
    keys_as_values: bool = False
    """There is no projection for the values, which start as the keys do."""
    gated: bool = False
    """Each query is followed by a gate, whose sigmoid multiplies that head's result."""
    always_causal: bool = False
    """Even within an image whose tokens see each other in other layers."""
    lends: bool = False
    """Later layers read its keys and values."""
    lender: int | None = None
    """The layer whose keys and values it reads. It then computes only queries."""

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
            qkv_bias=bias,
            out_bias=bias,
            kv_copies=copies,
            fp8_cache=config.arrangement.fp8_cache,
        )


def layer_windows(config: Settings, window: int | None, slides: list[bool]) -> list[int | None]:
    """By `layer_types`. Without that key, the layers for which `slides` is true have the window."""
    kinds = config.by_layer("layer_types", (SLIDING, FULL), [SLIDING if each else FULL for each in slides])
    return [window if kind == SLIDING else None for kind in kinds]


def attend_within_sequences(
    q: Array,
    k: Array,
    v: Array,
    ctx: Context,
    last_visible: Array | None,
    selected: Array | None = None,
    **options: Any,
) -> tuple[Array, Captures]:
    """Without a cache. The op takes only a plain causal mask, and gives no weights."""
    if last_visible is None and selected is None and not ctx.captures_attention:
        return ctx.ops["sequence_attention"](q, k, v, ctx.positions, ctx.present, **options), {}
    mixed, weights = dense_attention(q, k, v, ctx.positions, ctx.present, last_visible, selected=selected, **options)
    return mixed, {"attention_weights": weights} if ctx.captures_attention else {}


class Attention(nnx.Module):
    def __init__(self, config: AttentionConfig, dtype: DTypeLike) -> None:
        self.config = config
        self.heads = config.kv_heads * config.group
        borrows = config.lender is not None
        self.cache_spec: PagedSpec | BorrowedSpec = (
            PagedSpec((config.kv_heads, 2, config.head_dim), ("heads", None, None), config.window, config.fp8_cache)
            if config.lender is None
            else BorrowedSpec(config.lender)
        )
        self.cache_scales = cache_scales(config.fp8_cache and not borrows)
        stores = () if config.fp8_cache or borrows else (Need.of("store_heads"),)
        sizes = {"head_dim": config.head_dim, "value_bytes": jnp.dtype(dtype).itemsize}
        self.needs = (Need.of("paged_attention", **sizes), *stores)
        hidden = {"embed": config.hidden_size}
        # qkv is `[kv_heads, group + 2, head_dim, in]`. Each KV head sits beside its own queries, so splitting the
        # heads over devices moves no data.
        own = 0 if borrows else 1 if config.keys_as_values else 2
        queries = config.group * (1 + config.gated)
        fused = {"heads": config.kv_heads, "_role": queries + own, "_dim": config.head_dim}
        parts, copies = ("_role", (queries, *[1] * own)), (1, *[config.kv_copies] * own)
        inputs = {"embed": config.input_size or config.hidden_size}
        self.qkv = Linear(inputs, fused, dtype, bias=config.qkv_bias, parts=parts, copies=copies)
        self.out = Linear({**fused, "_role": config.group}, hidden, dtype, bias=config.out_bias)
        if config.qk_norm_eps is not None:
            spans = (self.heads, config.kv_heads // config.kv_copies) if config.norms_span_heads else (1, 1)
            q_norm, k_norm = (
                RMSNorm(heads * config.head_dim, config.qk_norm_eps, dtype, offset=config.norm_offset)
                for heads in spans
            )
            self.q_norm = q_norm
            if not borrows:
                self.k_norm = k_norm
        self.sinks = declare((self.heads,), dtype, ("heads",), std=1.0) if config.sinks else None

    @property
    def sites(self) -> dict[str, tuple[int, ...]]:
        return {"heads": (self.heads, self.config.head_dim)}

    def values_per_token(self, *, shares: int, groups: int) -> int:
        config = self.config
        return 2 * config.kv_heads * (config.group * (1 + config.gated) + 2) * config.head_dim // shares

    def __call__(
        self, x: Float[Array, "batch tokens hidden"], ctx: Context, cache: PagedView | Lent | None = None
    ) -> MixerOutput:
        config, stores = self.config, not isinstance(cache, Lent)
        entries, scales = cache if isinstance(cache, Lent) else (cache, value_of(self.cache_scales))
        qkv, gates = self.qkv(x, ctx), None
        if config.gated:
            pairs, rest = jnp.split(qkv, [2 * config.group], axis=3)
            qkv, gates = jnp.concatenate((pairs[:, :, :, ::2], rest), axis=3), pairs[:, :, :, 1::2]
        norms = self._norms_for_the_store() if stores and isinstance(entries, PagedView) else None
        qkv = qkv if norms else self._before_rotation(qkv, ctx)
        rotation, interleaved = config.rope.rotation(ctx), config.rope.interleaved
        sinks = None if self.sinks is None else self.sinks[...].astype(jnp.float32).reshape(config.kv_heads, -1)
        options: dict[str, Any] = {"scale": config.scale or config.head_dim**-0.5, "window": config.window}
        captures: Captures = {}
        if isinstance(entries, PagedView):
            assert ctx.layout is not None, "A cache needs a layout."
            batch = entries.batch._replace(last_visible=None) if config.always_causal else entries.batch
            step = (ctx.layout, ctx.ops, qkv, rotation, entries.pool, batch, scales, sinks, norms)
            mixed, pool = store_and_attend(*step, interleaved=interleaved, stores=stores, **options)
            updated = self.cache_spec if pool is None else pool
            entries = entries if pool is None else entries._replace(pool=pool)
        else:
            if entries is None:
                k, v = rotation.of(qkv[:, :, :, -2], interleaved), qkv[:, :, :, -1]
                entries = (k, v) if scales is None else (as_cached(k, scales[0]), as_cached(v, scales[1]))
            q, updated = rotation.of(qkv[:, :, :, : config.group], interleaved), None
            (k, v), last_visible = entries, None if config.always_causal else ctx.last_visible
            mixed, captures = attend_within_sequences(q, k, v, ctx, last_visible, sinks=sinks, **options)
        if config.lends:
            captures["lent"] = Lent(entries, scales)
        if gates is not None:
            mixed = (mixed * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(mixed.dtype)
        mixed = ctx.at("heads", mixed.reshape(*x.shape[:2], self.heads, -1)).reshape(mixed.shape)
        result, parts = self.out.with_parts(mixed, ctx)
        return MixerOutput(result, updated, captures, parts)

    def _norms_for_the_store(self) -> tuple[Norm, Norm] | None:
        """Where each head's norm is all that comes before the rotation, the op that rotates takes it on."""
        c = self.config
        if c.qk_norm_eps is None or c.norms_span_heads or c.query_growth or c.norms_values or c.keys_as_values:
            return None
        return self.q_norm.plain, self.k_norm.plain

    def _before_rotation(self, qkv: Float[Array, "batch tokens kv_heads roles dim"], ctx: Context) -> Array:
        """Its roles are the group's queries and then, unless those are borrowed, the key and the value."""
        config, eps = self.config, self.config.qk_norm_eps
        if eps is None and config.query_growth is None and not config.keys_as_values:
            return qkv

        def normed(x: Array, norm: RMSNorm) -> Array:
            return _over_all_heads(norm, x) if config.norms_span_heads else norm(x)

        q, k, v = jnp.split(qkv, [config.group, config.group + 1], axis=3)
        q = q if eps is None else normed(q, self.q_norm)
        if config.query_growth is not None:
            gain, length = config.query_growth
            growth = 1 + gain * jnp.log1p((ctx.positions // length).astype(jnp.float32))
            q = (q * growth[:, :, None, None, None]).astype(q.dtype)
        if config.lender is not None:
            return q
        v = k if config.keys_as_values else v
        if eps is not None:
            k, v = normed(k, self.k_norm), rms_norm(v, jnp.ones(config.head_dim), eps) if config.norms_values else v
        return jnp.concatenate((q, k, v), axis=3)


def _over_all_heads(norm: RMSNorm, x: Float[Array, "batch tokens kv_heads roles dim"]) -> Array:
    """All KV heads have as many copies, so those leave the mean square as it is."""
    weight = norm.weight[...].astype(jnp.float32).reshape(-1, *x.shape[3:])
    weight = jnp.repeat(weight, x.shape[2] // len(weight), axis=0)
    return rms_norm(x.reshape(*x.shape[:2], -1), weight.ravel(), norm.eps).reshape(x.shape)
