"""DeepSeek V3.2, and GLM-5 to 5.2: DeepSeek V3 with sparse attention."""

from collections.abc import Callable
from typing import ClassVar

from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.decoders.deepseek import DeepseekV3
from jaxserve.models.layers.contracts import Mixer
from jaxserve.models.layers.moe import sparse_layers
from jaxserve.models.layers.rope import Rope
from jaxserve.models.mixers.latent_attention import LatentConfig
from jaxserve.models.mixers.sparse_attention import IndexerConfig, SparseAttention

_INDEXER = {"q": "wq_b", "k": "wk", "k_norm": "k_norm", "gains": "weights_proj"}
_KINDS = {"F": "full", "S": "shared"}


class DeepseekV32(DeepseekV3):
    tensor_names = DeepseekV3.tensor_names | {
        f"layers.*.attention.indexer.{ours}": f"model.layers.*.self_attn.indexer.{theirs}"
        for ours, theirs in _INDEXER.items()
    }
    defaults = DeepseekV3.defaults | {"index_n_heads": 64, "first_k_dense_replace": 3, "n_shared_experts": 1}
    interleaves_indexer: ClassVar[bool] = False

    @classmethod
    def sparse_layers(cls, config: Settings, layers: int) -> list[bool]:
        return sparse_layers(config, layers)

    @classmethod
    def mixers(cls, config: Settings, dtype: DTypeLike) -> tuple[Rope, Callable[[int | None], Mixer]]:
        attention, own = LatentConfig.from_config(config), cls.has_indexer(config, config.integer("num_hidden_layers"))
        indexer = IndexerConfig.from_config(config, interleaved=cls.interleaves_indexer)
        return attention.rope, lambda n: SparseAttention(attention, indexer if n is None or own[n] else None, dtype)

    @classmethod
    def has_indexer(cls, config: Settings, layers: int) -> list[bool]:
        return [True] * layers


class GlmMoeDsa(DeepseekV32):
    defaults = DeepseekV32.defaults | {"index_n_heads": 32, "rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}
    interleaves_indexer = True

    @classmethod
    def has_indexer(cls, config: Settings, layers: int) -> list[bool]:
        """By a list, a pattern of letters, or a period."""
        every, offset = config.integer("index_topk_freq", 1), config.integer("index_skip_topk_offset", 2, minimum=0)
        kinds = ["shared" if max(index - offset + 1, 0) % every else "full" for index in range(layers)]
        key = "indexer_types" if "indexer_types" in config else "index_topk_pattern"
        if isinstance(pattern := config.get(key), str):
            config = config.with_values(**{key: [_KINDS.get(letter, letter) for letter in pattern]})
        if (kinds := config.by_layer(key, ("full", "shared"), kinds))[0] != "full":
            raise config.refuse(key, "a list that begins with full, as must that of index_skip_topk_offset")
        return [kind == "full" for kind in kinds]

    def ignores(self, tensor: str) -> bool:
        """A checkpoint may keep the indexers that it does not use."""
        number = tensor.removeprefix("model.layers.").partition(".self_attn.indexer.")[0]
        layers = self.layers[int(number) :][:1] if number.isdecimal() else ()
        return any(layer.attention.cache_spec[1] is None for layer in layers) or super().ignores(tensor)
