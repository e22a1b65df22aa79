"""Gemma 4's assistant: a narrow Gemma 4 that has no cache, and attends to its target's."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.kernels.matmul import einsum32
from jaxserve.models.config import Settings
from jaxserve.models.decoders.gemma4 import Gemma4, Gemma4Layer, layer_attentions
from jaxserve.models.drafts.base import Draft, check_fit
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheViews, Lent, PagedSpec
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, StackOutput
from jaxserve.models.layers.linear import Embedding, Linear
from jaxserve.models.layers.model import TensorNames
from jaxserve.models.layers.params import NonTrainable, declare


class Gemma4Assistant(Draft):
    """Every step of a chain stands at the newest token's position, and sees the tokens before that."""

    looks_back = 2
    """Its window leaves out its own position, and as in transformers includes both its ends."""

    def __init__(self, config: Settings, dtype: DTypeLike, target: DecoderConfig) -> None:
        text = config.section("text_config").with_defaults(**Gemma4.defaults)
        text.expect(hidden_size_per_layer_input=0, enable_moe_block=False, use_double_wide_mlp=False)
        attentions = [
            replace(each, lender=0, window=each.window and each.window + 1) for each in layer_attentions(text)
        ]
        decoder = replace(DecoderConfig.from_config(text, attentions[-1].rope), norms_results=True)
        check_fit(decoder, target, config.integer("backbone_hidden_size", 1536))
        layers = [Gemma4Layer(text, decoder, attention, dtype) for attention in attentions]
        super().__init__(decoder, layers, target, (target.num_layers,))
        self.state_size, self.tied = target.hidden_size, config.flag("tie_word_embeddings", True)
        self.attentions = tuple(attentions)
        self.join = Linear({"_both": 2 * self.state_size}, {"embed": decoder.hidden_size}, dtype, quantizable=False)
        self.widen = Linear({"embed": decoder.hidden_size}, {"_state": self.state_size}, dtype, quantizable=False)
        self.norm, self.head = decoder.norm(dtype), self.table(decoder.vocab_size)
        self.centroids: Embedding | None = nnx.data(None)
        if config.flag("use_ordered_embeddings", False):
            clusters = config.integer("num_centroids", 2048)
            self.top_clusters = config.integer("centroid_intermediate_top_k", 32)
            if decoder.vocab_size % clusters or clusters < self.top_clusters:
                raise config.refuse("num_centroids", f"a divisor of the vocabulary, and at least {self.top_clusters}")
            self.centroids = self.table(clusters)
            self.ordering = declare((decoder.vocab_size,), jnp.int32, (None,), std=0.0, kind=NonTrainable)
            """The tokens, cluster by cluster."""

    @property
    def tensor_names(self) -> TensorNames:  # type: ignore[override]
        own = {"join": "pre_projection", "widen": "post_projection", "head": self._tables[0]}
        clusters = {"centroids": "masked_embedding.centroids", "ordering": "masked_embedding.token_ordering"}
        return {**Gemma4.tensor_names, **own, **clusters, "embed": "no table"}

    @property
    def _tables(self) -> tuple[str, str]:
        """The one that is its head, and the one that is of no use."""
        return ("model.embed_tokens", "lm_head") if self.tied else ("lm_head", "model.embed_tokens")

    def ignores(self, tensor: str) -> bool:
        return tensor.startswith(self._tables[1]) or super().ignores(tensor)

    def fit_to(self, target: Decoder) -> None:
        """A layer reads the last of the target's caches of its kind, local or global."""
        specs = [(number, spec) for number, spec in enumerate(target.cache_specs) if isinstance(spec, PagedSpec)]
        if any(spec.fp8 for _, spec in specs):
            raise InvalidArgumentError("It reads the target's cache, and cannot read FP8. Leave out kv_cache_dtype.")
        last = {spec.window is None: (number, spec) for number, spec in specs}
        for own in self.attentions:
            spec = last.get(own.window is None, (0, None))[1]
            needed = _described(own.kv_heads, own.head_dim, own.window and own.window - 1)
            if needed != (found := spec and _described(spec.shape[0], spec.shape[-1], spec.window)):
                raise CheckpointError(
                    f"It does not fit the target: it reads a cache of {needed}, and the target's is of "
                    f"{found or 'another kind'}. Use the assistant that was published with this model."
                )
        self.lenders = tuple(dict.fromkeys(last[own.window is None] for own in self.attentions))

    def embedded(self, target: Decoder, ids: Array) -> Array:
        return target.embed(ids)

    def step(self, embeds: Array, state: Array, ctx: Context, caches: Sequence[CacheViews] | None) -> StackOutput:
        """`ctx` is that of the token before the newest, and `caches` are those of the `lenders`."""
        assert caches is not None
        views = {spec.window is None: view for (_, spec), view in zip(self.lenders, caches, strict=True)}
        lent = [Lent(views[own.window is None], None) for own in self.attentions]
        x = self.join(jnp.concatenate((embeds, state), axis=-1), ctx)
        return self.run_layers(x, replace(ctx, rope_positions=ctx.positions + 1), lent, final_norm=self.norm)

    def carried(self, hidden: Array, ctx: Context) -> Array:
        return self.widen(hidden, ctx)

    def candidates(self, target: Decoder, hidden: Array) -> tuple[Array, Array]:
        if self.centroids is None or self.head is None:
            return super().candidates(target, hidden)
        best = jax.lax.top_k(self.centroids.logits(hidden), self.top_clusters)[1]
        ids = self.ordering[...].reshape(len(self.centroids.weight), -1)[best].reshape(*hidden.shape[:-1], -1)
        return einsum32("brh,brch->brc", hidden, self.head(ids)), ids


def _described(heads: int, size: int, window: int | None) -> str:
    return f"{heads} heads of {size}" + (f" with a window of {window}" if window else "")
