"""MLA in which a token reads only those earlier ones that an indexer chooses, as in DeepSeek V3.2."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.attention.sparse import dense_selection
from jaxserve.kernels.ops import Need
from jaxserve.kernels.store import Rotation
from jaxserve.models.config import Settings
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import MixerOutput, PagedSpec, PagedView
from jaxserve.models.layers.encoder import LayerNorm
from jaxserve.models.layers.linear import Linear
from jaxserve.models.mixers.latent_attention import LatentAttention, LatentConfig
from jaxserve.sharding import latent_attention as sharded


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    dim: int
    top_k: int
    interleaved: bool

    @classmethod
    def from_config(cls, config: Settings, *, interleaved: bool) -> "IndexerConfig":
        config.integer("q_lora_rank")
        rope_dim = config.integer("qk_rope_head_dim")
        if (dim := config.integer("index_head_dim", 128)) < rope_dim:
            raise config.refuse("index_head_dim", f"at least qk_rope_head_dim ({rope_dim})")
        interleaved = config.flag("indexer_rope_interleave", interleaved)
        return cls(config.integer("index_n_heads"), dim, config.integer("index_topk", 2048), interleaved)


class Indexer(nnx.Module):
    """Every device holds all of it. No gradient reaches it, since its result is a choice."""

    def __init__(self, config: IndexerConfig, latent: LatentConfig, dtype: DTypeLike) -> None:
        hidden, self.config = {"embed": latent.hidden_size}, config
        self.q = Linear({"_latent": latent.query_rank or 0}, {"_heads": config.heads, "_dim": config.dim}, dtype)
        self.k, self.k_norm = Linear(hidden, {"_dim": config.dim}, dtype), LayerNorm(config.dim, 1e-6, dtype)
        self.gains = Linear(hidden, {"_heads": config.heads}, dtype, quantizable=False)
        self.needs = (Need.of("select_tokens", heads=config.heads, dim=config.dim),)

    def __call__(
        self, x: Array, query_latent: Array, rotation: Rotation, ctx: Context, cache: PagedView | None
    ) -> tuple[Array, Array | None]:
        """`Context.selected`, and the new pool of keys."""
        c, gains = self.config, self.gains(x, ctx).astype(jnp.float32)
        q, k = (rotation.of(part, c.interleaved) for part in (self.q(query_latent, ctx), self.k_norm(self.k(x, ctx))))
        if cache is None or ctx.layout is None:
            return dense_selection(q, gains, k, ctx.present, c.top_k), None
        return sharded.store_and_select(ctx.layout, ctx.ops, q, gains, k, *cache, top_k=c.top_k)


class SparseAttention(LatentAttention):
    """Its caches are the latents and the indexer's keys. Without an indexer, it reads what an earlier layer chose."""

    def __init__(self, config: LatentConfig, indexer: IndexerConfig | None, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        self.indexer = None if indexer is None else Indexer(indexer, config, dtype)
        self.cache_spec = (self.cache_spec, None if indexer is None else PagedSpec((indexer.dim,), (None,)))
        kept = (need for need in self.needs if need.op in ("store_latents", "by_head"))
        self.needs = (Need.of("sparse_attention", rank=config.rank, rope_dim=config.rope_dim), *kept)

    def values_per_token(self, *, shares: int, groups: int) -> int:
        c = self.indexer and self.indexer.config
        return super().values_per_token(shares=shares, groups=groups) + (2 * (c.heads * c.dim + c.top_k) if c else 0)

    def __call__(  # type: ignore[override]
        self, x: Float[Array, "batch tokens hidden"], ctx: Context, cache: tuple[PagedView, PagedView] | None = None
    ) -> MixerOutput:
        (q, entry, query_latent), (latents, keys) = self.project(x, ctx), cache or (None, None)
        selected, pool = ctx.selected, None
        if self.indexer is not None:
            selected, pool = self.indexer(x, query_latent, self.config.rope.rotation(ctx), ctx, keys)
        assert selected is not None, "No earlier layer has an indexer."
        output = self.attend(q, entry, ctx, latents, selected)
        return output._replace(cache=cache and (output.cache, pool), captures=output.captures | {"selected": selected})
