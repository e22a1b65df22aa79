"""Multi-head latent attention (MLA): a token's keys and values are projections of one small cached vector.

Decode and cached prefixes are *absorbed*: the key projection moves onto the queries, so the latents are read as they
are. A long step *expands* its own tokens into full keys and values, where cheaper scores repay that, and merges the
result with the absorbed one for the prefix.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.low_rank import own_slot
from jaxserve.kernels.matmul import dense_by_head, precision_of
from jaxserve.kernels.ops import Need
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.quantized import as_cached
from jaxserve.kernels.store import latent_parts
from jaxserve.models.config import Settings
from jaxserve.models.layers.attention import attend_within_sequences
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheSpecs, MixerOutput, PagedSpec, PagedView
from jaxserve.models.layers.edits import slot_by_slot
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.norm import RMSNorm
from jaxserve.models.layers.params import cache_scales
from jaxserve.models.layers.rope import Rope
from jaxserve.sharding import latent_attention as sharded

_INNER_EPS = 1e-6  # DeepSeek's code uses this for the two inner norms, whatever `rms_norm_eps` says.


@dataclass(frozen=True)
class LatentConfig:
    hidden_size: int
    heads: int
    query_rank: int | None
    rank: int
    plain_dim: int
    """The part of a query or a key that is not rotated."""
    rope_dim: int
    value_dim: int
    rope: Rope
    fp8_cache: bool

    @classmethod
    def from_config(cls, config: Settings) -> "LatentConfig":
        heads, rope_dim = config.integer("num_attention_heads"), config.integer("qk_rope_head_dim")
        config.expect(attention_bias=False, num_key_value_heads=heads, partial_rotary_factor=1)
        return cls(
            hidden_size=config.integer("hidden_size"),
            heads=heads,
            query_rank=config.integer("q_lora_rank") if "q_lora_rank" in config else None,
            rank=config.integer("kv_lora_rank"),
            plain_dim=config.integer("qk_nope_head_dim"),
            rope_dim=rope_dim,
            value_dim=config.integer("v_head_dim"),
            rope=replace(Rope.from_config(config, rope_dim), interleaved=config.flag("rope_interleave", True)),
            fp8_cache=config.arrangement.fp8_cache,
        )

    @property
    def scale(self) -> float:
        return (self.plain_dim + self.rope_dim) ** -0.5 * self.rope.score_gain

    def expands(self, tokens: int, rows: int) -> bool:
        """Whether a step is mostly prefill, and long enough that cheaper scores repay making full keys and values."""
        head = self.plain_dim + self.value_dim
        return tokens > rows and tokens / 2 * (2 * self.rank - head) > self.rank * head


class LatentAttention(nnx.Module):
    def __init__(self, config: LatentConfig, dtype: DTypeLike) -> None:
        self.config = c = config
        self.heads = c.heads
        entry = c.rank + c.rope_dim
        self.cache_spec: CacheSpecs = PagedSpec((entry,), (None,), fp8=c.fp8_cache)
        self.cache_scales = cache_scales(c.fp8_cache)
        self.needs = (
            Need.of("by_head"),
            Need.of("absorbed_attention", rank=c.rank, rope_dim=c.rope_dim),
            Need.of("expanded_attention", plain_dim=c.plain_dim, rope_dim=c.rope_dim, value_dim=c.value_dim),
            *(() if c.fp8_cache else (Need.of("store_latents", rank=c.rank, rope_dim=c.rope_dim),)),
        )
        hidden, query = {"embed": c.hidden_size}, {"heads": c.heads, "_dim": c.plain_dim + c.rope_dim}
        if c.query_rank is None:
            self.q = Linear(hidden, query, dtype)
            self.kv_down = Linear(hidden, {"_latent": entry}, dtype)
        else:
            self.down = Linear(
                hidden, {"_latent": c.query_rank + entry}, dtype, parts=("_latent", (c.query_rank, entry))
            )
            self.q_norm = RMSNorm(c.query_rank, _INNER_EPS, dtype)
            self.q_up = Linear({"_latent": c.query_rank}, query, dtype)
        self.kv_norm = RMSNorm(c.rank, _INNER_EPS, dtype)
        # The absorbed form multiplies by this one head by head and from both sides, so it stays in floats.
        self.kv_up = Linear(
            {"_latent": c.rank}, {"heads": c.heads, "_dim": c.plain_dim + c.value_dim}, dtype, quantizable=False
        )
        self.out = Linear({"heads": c.heads, "_dim": c.value_dim}, hidden, dtype)

    @property
    def sites(self) -> dict[str, tuple[int, ...]]:
        return {"heads": (self.heads, self.config.value_dim)}

    def values_per_token(self, *, shares: int, groups: int) -> int:
        c = self.config
        return c.heads * (2 * c.rank + 2 * c.plain_dim + c.rope_dim + 3 * c.value_dim) // shares

    def __call__(
        self, x: Float[Array, "batch tokens hidden"], ctx: Context, cache: PagedView | None = None
    ) -> MixerOutput:
        return self.attend(*self.project(x, ctx)[:2], ctx, cache)

    def project(self, x: Float[Array, "batch tokens hidden"], ctx: Context) -> tuple[Array, Array, Array]:
        """The queries, the cache's entry before its norm and rope, and what the queries were made from."""
        if self.config.query_rank is None:
            return self.q(x, ctx), self.kv_down(x, ctx), x
        latent, entry = jnp.split(self.down(x, ctx), [self.config.query_rank], axis=-1)
        latent = self.q_norm(latent)
        return self.q_up(latent, ctx), entry, latent

    def attend(
        self, q: Array, entry: Array, ctx: Context, cache: PagedView | None, selected: Array | None = None
    ) -> MixerOutput:
        """`selected` is as a `Context` has it."""
        c = self.config
        q_plain, weight, rotation = q[..., : c.plain_dim], self.kv_norm.weight[...], c.rope.rotation(ctx)
        options: dict[str, Any] = {"eps": self.kv_norm.eps, "interleaved": c.rope.interleaved}

        if cache is None or ctx.layout is None:
            q_rope, latent, k_rope = latent_parts(q, entry, weight, rotation, **options)
            latent, k_rope = self._as_cached(latent), self._as_cached(k_rope)
            k_plain, v = jnp.split(self.kv_up(latent, ctx), [c.plain_dim], axis=-1)
            k = jnp.concatenate((k_plain, jnp.broadcast_to(k_rope[:, :, None], q_rope.shape)), axis=-1)
            q = jnp.concatenate((q_plain, q_rope), axis=-1)[:, :, :, None]
            mixed, captures = attend_within_sequences(q, k, v, ctx, None, selected, scale=c.scale)
            return MixerOutput(self.out(ctx.at("heads", mixed[:, :, :, 0]), ctx), None, captures)

        (pool, batch), scales = cache, None if self.cache_scales is None else self.cache_scales[...]
        q_rope, latent, k_rope, pool = sharded.store(
            ctx.layout, ctx.ops, q, pool, (entry, rotation, batch), (weight, scales), **options
        )
        # Absorbed: the key projection moves onto the queries, and the value projection onto the result.
        expands = selected is None and not ctx.ops.deterministic and c.expands(q.shape[1], batch.counts.shape[1])
        q_latent = self._by_head(q, ctx, batch if expands else None, backwards=True)
        absorbed = (ctx.layout, ctx.ops, self._scaled(q_latent), self._scaled(q_rope), pool)
        if selected is not None:
            mixed = self._scaled(sharded.sparse(*absorbed, selected, c.scale))
            return self._output(self._by_head(mixed, ctx, None, backwards=False), pool, ctx)
        cached = sharded.absorbed(*absorbed, batch, scale=c.scale, prefix_only=expands)
        mixed = self._by_head(self._scaled(cached.out), ctx, batch if expands else None, backwards=False)
        if expands:
            latent, k_rope = self._as_cached(latent), self._as_cached(k_rope)
            arguments = (q_plain, q_rope, self.kv_up(latent, ctx), k_rope, cached._replace(out=mixed), batch)
            mixed = sharded.expanded(ctx.layout, ctx.ops, *arguments, scale=c.scale)
        return self._output(mixed, pool, ctx)

    def _output(self, heads: Array, pool: Array, ctx: Context) -> MixerOutput:
        result, parts = self.out.with_parts(ctx.at("heads", heads), ctx)
        return MixerOutput(result, pool, {}, parts)

    def _by_head(self, whole: Array, ctx: Context, prefixes: PagedBatch | None, *, backwards: bool) -> Array:
        """Latents times the values' rows of `kv_up`; or `backwards`, the queries' plain parts times the keys' rows."""
        assert ctx.layout is not None
        c, einsum = self.config, functools.partial(jnp.einsum, precision=precision_of(whole.dtype))
        rows = slice(0, c.plain_dim) if backwards else slice(c.plain_dim, c.plain_dim + c.value_dim)
        x = whole[..., rows] if backwards else whole
        if ctx.ops.deterministic:
            return self._by_head_in_order(x, rows, ctx, backwards=backwards)
        plain = functools.partial(
            sharded.by_head,
            ctx.layout,
            ctx.ops,
            weight=self.kv_up.weight[...],
            prefixes=prefixes,
            rows=range(rows.start, rows.stop),
            backwards=backwards,
        )
        if (low_rank := ctx.low_rank(self.kv_up.role)) is None:
            return plain(whole)
        a, b = low_rank.a, low_rank.b[:, rows]
        if backwards:
            y = plain(low_rank.stretched(x, ctx.lora_slots, rows))
            return y + einsum("bthsk,skr->bthr", own_slot(einsum("bthd,hdsk->bthsk", x, b), ctx.lora_slots), a)
        y = low_rank.stretched(plain(x), ctx.lora_slots, rows)
        return y + einsum("bthsk,hdsk->bthd", own_slot(einsum("bthr,skr->bthsk", x, a), ctx.lora_slots), b)

    def _by_head_in_order(self, x: Array, rows: slice, ctx: Context, *, backwards: bool) -> Array:
        """The same with the tokens as the left operand of each product, which `einsum` does not promise."""

        def times(x: Array, weight: Array) -> Array:
            return dense_by_head(x, weight[:, rows].mT if backwards else weight[:, rows])

        def adapted(a: Array, b: Array) -> Array:
            a = jnp.broadcast_to(a, (self.heads, *a.shape))
            return dense_by_head(times(x, b), a.mT) if backwards else times(dense_by_head(x, a), b)

        y, low_rank = times(x, self.kv_up.weight[...]), ctx.low_rank(self.kv_up.role)
        return y if low_rank is None else y + slot_by_slot(low_rank, ctx.lora_slots, adapted)

    def _as_cached(self, x: Array) -> Array:
        """So that a result does not depend on which of its tokens were read from an FP8 cache."""
        return x if self.cache_scales is None else as_cached(x, self.cache_scales[0])

    def _scaled(self, x: Array) -> Array:
        """An FP8 cache's scale moves onto the queries and the result. The latent is both key and value, so has one."""
        return x if self.cache_scales is None else (x * self.cache_scales[0]).astype(x.dtype)
