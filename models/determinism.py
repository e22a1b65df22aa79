"""Which models have a deterministic mode."""

from collections.abc import Sequence

from flax import nnx

from jaxserve.errors import InvalidArgumentError
from jaxserve.models.layers.contracts import paged_specs, state_specs
from jaxserve.models.layers.decoder import Decoder, OwnWeights
from jaxserve.models.layers.edits import LayerLora
from jaxserve.models.layers.linear import Linear


def check_has_fixed_order(model: Decoder, option: str) -> None:
    """Refuses what would make a token's bits depend on more than the tokens before it."""
    linears = (node for _, node in nnx.iter_graph(model) if isinstance(node, Linear))
    unordered = {
        "a model that is split over devices (tp_size)": model.config.shares > 1,
        "quantized weights (quantization)": any(linear.format is not None for linear in linears),
        "an FP8 cache (kv_cache_dtype)": any(spec.fp8 for spec in paged_specs(model.cache_specs)),
        "recurrent layers": bool(state_specs(model.cache_specs)),
        "sparse attention": any(need.op == "sparse_attention" for need in model.kernel_needs),
    }
    _refuse(option, unordered)


def check_adapter_has_fixed_order(option: str, layers: Sequence[LayerLora], own: OwnWeights) -> None:
    parts = [low_rank for layer in layers for low_rank in layer.values()]
    unordered = {
        "DoRA": any(part.stretch is not None for part in parts),
        "an adapter on routed experts": any(part.stacked for part in parts),
        "an adapter that changes embeddings, the head, norms or a tower": bool(own),
    }
    _refuse(option, unordered)


def _refuse(option: str, unordered: dict[str, bool]) -> None:
    for feature, present in unordered.items():
        if present:
            raise InvalidArgumentError(f"{option} does not work with {feature}. Leave it out.")
