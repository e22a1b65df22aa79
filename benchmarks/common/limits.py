"""The least time that the H100 could take for a model's steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

BYTES_PER_SECOND = 2.93e12
"""A device-to-device copy on the reference H100."""
FLOPS_PER_SECOND = 639e12
"""bf16 matrix products there, sustained through 32 layers."""
_WEIGHT_BYTES = {None: 2, "fp8": 1, "awq": 0.5 + 2.5 / 128, "mxfp4": 0.5 + 1 / 32}


@dataclass(frozen=True)
class Costs:
    """Calculated from a model's shapes, for evenly spread routing. Products are counted at bfloat16's rate."""

    common_weights: int
    """Those of the layers that every token is multiplied by."""
    routed_weights: int
    routed_share: float
    """The part of the routed experts that one token takes."""
    head_weights: int
    cached_values: tuple[tuple[int, float], ...]
    """For each cache, those of one token, and its window."""
    state_bytes: int
    """Of one request's recurrent layers."""
    common_bytes: float
    routed_bytes: float
    """Of one such weight. The head and the caches take two a value."""

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Costs":
        import jax
        from flax import nnx

        from jaxserve.models.config import Arrangement, Settings
        from jaxserve.models.layers.contracts import paged_specs, state_specs
        from jaxserve.models.layers.moe import MoE
        from jaxserve.models.registry import build_model

        model = build_model(Settings(config, arrangement=Arrangement(fuse_shared=False)), jax.numpy.bfloat16)
        blocks = [node for _, node in nnx.iter_graph(model) if isinstance(node, MoE)]
        routed = sum(block.gate_up.weight.size + block.down.weight.size for block in blocks)
        method, specs = config.get("quantization_config", {}).get("quant_method"), model.cache_specs
        return cls(
            common_weights=sum(leaf.size for leaf in jax.tree.leaves(model.layers)) - routed,
            routed_weights=routed,
            routed_share=blocks[0].routing.top_k / blocks[0].routing.experts if blocks else 0,
            head_weights=model.embed.weight.size,
            cached_values=tuple((math.prod(spec.shape), spec.window or math.inf) for spec in paged_specs(specs)),
            state_bytes=sum(math.prod(spec.shape) * spec.dtype(model.dtype).itemsize for spec in state_specs(specs)),
            common_bytes=_WEIGHT_BYTES[None if method == "mxfp4" else method],
            routed_bytes=_WEIGHT_BYTES[method],
        )

    def decode_seconds(self, contexts: Sequence[float]) -> float:
        """One step: the slower of reading and multiplying by the weights, plus the caches. A state is written too."""
        batch = len(contexts)
        multiply = self.prefill_seconds(batch) + 2 * self.head_weights * batch / FLOPS_PER_SECOND
        cached = sum(values * np.minimum(contexts, window).sum() for values, window in self.cached_values)
        return max(self.reading_seconds(batch), multiply) + 2 * (cached + batch * self.state_bytes) / BYTES_PER_SECOND

    def reading_seconds(self, tokens: int) -> float:
        """Of the weights that a step of so many tokens uses."""
        routed = self.routed_weights * (1 - (1 - self.routed_share) ** tokens)
        read = self.common_bytes * self.common_weights + self.routed_bytes * routed + 2 * self.head_weights
        return read / BYTES_PER_SECOND

    def prefill_seconds(self, tokens: int) -> float:
        """The layers' matrix products alone, without attention."""
        return 2 * (self.common_weights + self.routed_weights * self.routed_share) * tokens / FLOPS_PER_SECOND
