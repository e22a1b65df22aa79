"""Which of a model's projections stay packed, and a quantized checkpoint's tensors as those then take them.

Heads, embeddings, routers, MLA's `kv_b_proj` and vision towers are held as floats, whatever the checkpoint has.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from flax import nnx

from jaxserve.checkpoint.derived import Tensor, read_whole
from jaxserve.checkpoint.eight_bit import KIND_OF, with_scales
from jaxserve.checkpoint.four_bit import take_four_bit
from jaxserve.checkpoint.fused import fused_prefix
from jaxserve.checkpoint.names import pieces_of
from jaxserve.checkpoint.quantize import quantized
from jaxserve.checkpoint.schemes import Scheme
from jaxserve.errors import CheckpointError
from jaxserve.kernels.quantized import LEVELS
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.moe import StackedLinear
from jaxserve.sharding.mesh import Layout


def plan_quantized(scheme: Scheme, model: Decoder, layout: Layout) -> None:
    """Before there are tensors to look at: gives quantized shapes to the projections that the settings cover."""
    for linear, names in () if scheme.expands else _projections(model):
        if not any(map(scheme.skips, {names[0], names[-1]})):
            _store_as(linear, scheme, layout, scheme.kind, None)


def decode_quantized(scheme: Scheme, model: Decoder, layout: Layout, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Corrects the plan where the tensors differ from it, and returns them as the model's parameters take them."""
    tensors = {name: tensor for name, tensor in stored.items() if not model.ignores(name)}
    four_bit = take_four_bit(scheme, tensors) if scheme.kind in LEVELS else {}
    weights = {name.removesuffix(".weight"): tensor for name, tensor in tensors.items() if name.endswith(".weight")}
    formats: dict[str, tuple[str | None, np.dtype | None]] = {
        **{
            name: (None if scheme.kind in LEVELS else KIND_OF.get(weight.dtype), None)
            for name, weight in weights.items()
        },
        **{name: (matrix.kind, matrix.scale_dtype) for name, matrix in four_bit.items()},
    }
    held: dict[str, Linear] = {}
    for linear, names in _projections(model):
        if linear.kind is not None and not scheme.on_load:
            found = {formats[name] for name in names if name in formats}
            if len(found) > 1 and isinstance(linear, StackedLinear):
                raise CheckpointError(
                    f"The experts from {names[0]} to {names[-1]} are not all quantized alike. If only the shared "
                    "experts differ, pass disable_shared_experts_fusion=True."
                )
            _store_as(linear, scheme, layout, *(found.pop() if len(found) == 1 else (None, None)))
        if linear.kind is not None:
            held |= dict.fromkeys(names, linear)
        if linear.bias is None:  # GPTQ's tools write a bias of zeros where the model has none.
            for name in (f"{name}.bias" for name in names if name in four_bit):
                if name in tensors and not read_whole(tensors[name]).any():
                    del tensors[name]

    for name, matrix in four_bit.items():
        parts = {"weight": matrix.floats()}
        if name in held:
            parts = matrix.packed(held[name].group, layout.shares(held[name].input_axes[0]))
        tensors |= {f"{name}.{leaf}": part for leaf, part in parts.items()}
    for name, weight in weights.items():
        if scheme.on_load and name in held and weight.dtype.itemsize > 1 and len(weight.shape) == 2:
            pair = quantized(f"{name}.weight", weight, scheme.kind, weight.shape[1] // held[name].group)
            tensors[f"{name}.weight"], tensors[f"{name}.scales"] = pair
        elif formats[name][0] is not None and not scheme.on_load:
            tensors |= with_scales(name, tensors, scheme, held[name].group if name in held else None)
    return tensors


def quantizable_modules(model: Decoder) -> set[str]:
    return {name for _, names in _projections(model) for name in names}


def _projections(model: Decoder) -> Iterator[tuple[Linear, list[str]]]:
    """Each projection that can be quantized, and the checkpoint's modules that it is made of."""
    for path, module in nnx.iter_graph(model):
        if isinstance(module, Linear) and module.quantizable and path[0] == "layers":
            pieces = pieces_of(model, (*path, "weight"), module.weight.shape)
            fused = fused_prefix(model, path)
            yield module, [fused] if fused else [piece.name.removesuffix(".weight") for piece in pieces]


def _store_as(linear: Linear, scheme: Scheme, layout: Layout, kind: str | None, scale_dtype: np.dtype | None) -> None:
    """A group lies within one block of the checkpoint and one device's share, so edge blocks need no special case."""
    shares = layout.shares(linear.input_axes[0])
    group = math.gcd(math.prod(linear.input_shape) // shares, scheme.block[1] if scheme.block else 0)
    splits_a_byte = kind in LEVELS and group % 2
    linear.store_as(None if splits_a_byte else kind, group, shares, scale_dtype)
