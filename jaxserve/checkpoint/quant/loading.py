"""Which of a model's projections stay packed, and a quantized checkpoint's tensors as those then take them."""

import logging
import math
from collections.abc import Mapping

import numpy as np

from jaxserve.checkpoint.io.lazy import LazyTensor, Tensor, read_whole
from jaxserve.checkpoint.quant.eight_bit import FORMAT_OF_DTYPE, unpack_words, unstack_scales, with_scales
from jaxserve.checkpoint.quant.four_bit import FourBitMatrix, take_four_bit
from jaxserve.checkpoint.quant.projections import Storage, projections, share_of
from jaxserve.checkpoint.quant.quantize import quantized
from jaxserve.checkpoint.quant.schemes import Scheme
from jaxserve.errors import CheckpointError
from jaxserve.kernels.weight_formats import EightBit, FourBit, Int8
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.moe import StackedLinear
from jaxserve.sharding.mesh import Layout

logger = logging.getLogger(__name__)


def plan_quantized(scheme: Scheme, model: Decoder, layout: Layout) -> None:
    """Before there are tensors to look at: gives quantized shapes to the projections that the settings cover."""
    packed = Storage() if scheme.expanded else Storage(scheme.format, scheme.group(0), order=scheme.scattered or None)

    def skips(name: str) -> bool:
        return scheme.skips(name) or scheme.skips(model.name_in_transformers(name))

    for projection in projections(model):
        skipped = (any(map(skips, {part[0], part[-1]})) for part in projection.parts)
        projection.store_as([Storage() if skip else packed for skip in skipped], layout)


def decode_quantized(scheme: Scheme, model: Decoder, layout: Layout, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Corrects the plan where the tensors differ from it, and returns them as the model's parameters take them."""
    tensors = {name: tensor for name, tensor in stored.items() if not model.ignores(name)}
    unstack_scales(tensors, scheme, model.respelled)
    if scheme.method == "compressed-tensors" and isinstance(scheme.format, Int8):
        unpack_words(tensors)
    if scheme.expanded:
        logger.warning(f"8-bit weights with zeros or with actorder 'group' are held as {model.dtype}, not in 8 bits.")
    four_bit = take_four_bit(scheme, tensors) if isinstance(scheme.format, FourBit) else {}
    weights = {name.removesuffix(".weight"): tensor for name, tensor in tensors.items() if name.endswith(".weight")}
    storages = dict.fromkeys(weights, Storage())
    for name, weight in weights.items():
        if isinstance(scheme.format, EightBit) and weight.dtype in FORMAT_OF_DTYPE:
            storages[name] = Storage(FORMAT_OF_DTYPE[weight.dtype], scheme.group(0))
    storages |= {name: Storage(matrix.format, scheme.group(0), matrix.scale_dtype) for name, matrix in four_bit.items()}

    held: dict[str, Linear] = {}
    expanded: list[str] = []
    for projection in projections(model):
        linear, names = projection.linear, projection.names
        if scheme.on_load:
            held |= dict.fromkeys(names if linear.format else (), linear)
        elif any(holder.format for holder in linear.holders):  # The kernels were chosen for the plan.
            held |= projection.store_as([_storage_of(part, storages, four_bit) for part in projection.parts], layout)
        expanded += [name for name in names if name in four_bit and name not in held]
        if linear.bias is None:  # GPTQ's tools write a bias of zeros where the model has none.
            for name in (f"{name}.bias" for name in names if name in four_bit):
                if name in tensors and not read_whole(tensors[name]).any():
                    del tensors[name]
    if expanded:
        values = sum(math.prod(four_bit[name].shape) for name in expanded)
        logger.warning(
            f"{expanded[0]} and {len(expanded) - 1} more 4-bit matrices are expanded to {model.dtype}, and take "
            f"{values * model.dtype.itemsize:,} bytes in place of about {values // 2:,}. Their groups are uneven or "
            "split a byte between devices, or the settings list them as not quantized."
        )

    _add_four_bit(tensors, four_bit, held, layout)
    for name, weight in weights.items():
        if scheme.on_load and name in held and weight.dtype.itemsize > 1 and len(weight.shape) == 2:
            pair = quantized(f"{name}.weight", weight, scheme.on_load, weight.shape[1] // held[name].group)
            tensors[f"{name}.weight"], tensors[f"{name}.scales"] = pair
        elif storages[name].format is not None and not scheme.on_load:
            tensors |= with_scales(name, tensors, scheme, held[name].group if name in held else None)
    return tensors


def quantizable_modules(model: Decoder) -> set[str]:
    return {name for projection in projections(model) for name in projection.names}


def _storage_of(part: list[str], storages: Mapping[str, Storage], four_bit: Mapping[str, FourBitMatrix]) -> Storage:
    found = {storages[name] for name in part if name in storages} or {Storage()}
    if len(found) > 1:
        raise CheckpointError(
            f"The experts from {part[0]} to {part[-1]} are not all quantized alike. If only the shared experts differ, "
            "pass disable_shared_experts_fusion=True."
        )
    matrices = [four_bit[name] for name in part if name in four_bit]
    if not all(matrix.even for matrix in matrices):
        return Storage()
    if all(matrix.order is None for matrix in matrices):
        return found.pop()
    return found.pop()._replace(order=b"".join(matrix.columns.tobytes() for matrix in matrices))


def _add_four_bit(
    tensors: dict[str, Tensor], four_bit: Mapping[str, FourBitMatrix], held: Mapping[str, Linear], layout: Layout
) -> None:
    for name, matrix in four_bit.items():
        parts = {"weight": matrix.floats()}
        if holder := held.get(name):
            parts = matrix.packed(holder.group, share_of(holder, layout))
            if holder.order is not None:
                parts["order"] = LazyTensor(matrix.path, np.dtype(np.int32), matrix.shape[1:], matrix.columns.copy)
        tensors |= {f"{name}.{leaf}": part for leaf, part in parts.items()}

    # An expert's activations are made in the order that its `down` takes them in, so devices exchange none.
    for name, matrix in four_bit.items():
        if matrix.order is not None and isinstance(holder := held.get(name), StackedLinear) and holder.parts is None:
            prefix = name.removesuffix("down_proj")
            leaves = ("weight", "scales", "extra", "bias")
            for key in (f"{prefix}{half}_proj.{leaf}" for half in ("gate", "up") for leaf in leaves):
                if key in tensors and tensors[key].shape[:1] == matrix.order.shape:
                    tensors[key] = _with_rows(tensors[key], matrix.order)


def _with_rows(tensor: Tensor, rows: np.ndarray) -> LazyTensor:
    return LazyTensor(tensor.path, tensor.dtype, tensor.shape, lambda: read_whole(tensor)[rows])
