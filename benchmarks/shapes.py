"""Model shapes to run with random weights, and the least time that the H100 could take on them."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BYTES_PER_SECOND = 2.93e12
"""A device-to-device copy on the reference H100."""
FLOPS_PER_SECOND = 639e12
"""bf16 matrix products there, sustained through 32 layers."""

_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rms_norm_eps": 1e-5}

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": _LLAMA
    | {
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rope_theta": 500_000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "tiny": _LLAMA
    | {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 16_384,
    },
}


@contextmanager
def config_folder(config: dict[str, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


@dataclass(frozen=True)
class Costs:
    """Calculated from a config, for two bytes a value."""

    layer_weights: int
    head_weights: int
    cached_values: int
    """For one token, over all layers."""

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Costs":
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        kv_width = 2 * config["num_key_value_heads"] * hidden // config["num_attention_heads"]
        layer = hidden * (2 * hidden + kv_width + 3 * config["intermediate_size"])
        return cls(layers * layer, hidden * config["vocab_size"], layers * kv_width)

    def decode_seconds(self, contexts: Sequence[float]) -> float:
        """One step: the slower of reading and multiplying by the weights, plus reading the cache."""
        weights = self.layer_weights + self.head_weights
        matmuls = max(2 * weights / BYTES_PER_SECOND, 2 * weights * len(contexts) / FLOPS_PER_SECOND)
        return matmuls + 2 * self.cached_values * sum(contexts) / BYTES_PER_SECOND

    def prefill_seconds(self, tokens: int) -> float:
        """The layers' matrix products alone, without attention."""
        return 2 * self.layer_weights * tokens / FLOPS_PER_SECOND
