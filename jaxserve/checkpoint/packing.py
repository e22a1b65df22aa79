"""Which of a model's projections stay packed, and a quantized checkpoint's tensors as those then take them."""

import logging
import math
from collections.abc import Mapping

import numpy as np

from jaxserve.checkpoint.derived import Derived, Tensor, read_whole
from jaxserve.checkpoint.eight_bit import KIND_OF, unstack_scales, with_scales
from jaxserve.checkpoint.four_bit import FourBit, take_four_bit
from jaxserve.checkpoint.projections import Format, projections, share_of
from jaxserve.checkpoint.quantize import quantized
from jaxserve.checkpoint.schemes import Scheme
from jaxserve.errors import CheckpointError
from jaxserve.kernels.quantized import LEVELS
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.moe import StackedLinear
from jaxserve.sharding.mesh import Layout

logger = logging.getLogger(__name__)


def plan_quantized(scheme: Scheme, model: Decoder, layout: Layout) -> None:
    """Before there are tensors to look at: gives quantized shapes to the projections that the settings cover."""
    packed = Format(scheme.kind, scheme.group(0), order=scheme.scattered or None)
    for projection in projections(model):
        skipped = (any(map(scheme.skips, {part[0], part[-1]})) for part in projection.parts)
        projection.store_as([Format() if skip else packed for skip in skipped], layout)


def decode_quantized(scheme: Scheme, model: Decoder, layout: Layout, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Corrects the plan where the tensors differ from it, and returns them as the model's parameters take them."""
    tensors = {name: tensor for name, tensor in stored.items() if not model.ignores(name)}
    unstack_scales(tensors, scheme)
    four_bit = take_four_bit(scheme, tensors) if scheme.kind in LEVELS else {}
    weights = {name.removesuffix(".weight"): tensor for name, tensor in tensors.items() if name.endswith(".weight")}
    formats = dict.fromkeys(weights, Format())
    for name, weight in weights.items():
        if scheme.kind not in LEVELS and weight.dtype in KIND_OF:
            formats[name] = Format(KIND_OF[weight.dtype], scheme.group(0))
    formats |= {name: Format(matrix.kind, scheme.group(0), matrix.scale_dtype) for name, matrix in four_bit.items()}

    held: dict[str, Linear] = {}
    expanded: list[str] = []
    for projection in projections(model):
        linear, names = projection.linear, projection.names
        if scheme.on_load:
            held |= dict.fromkeys(names if linear.kind else (), linear)
        elif any(holder.kind for holder in linear.holders):  # The kernels were chosen for the plan.
            held |= projection.store_as([_format_of(part, formats, four_bit) for part in projection.parts], layout)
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
            pair = quantized(f"{name}.weight", weight, scheme.kind, weight.shape[1] // held[name].group)
            tensors[f"{name}.weight"], tensors[f"{name}.scales"] = pair
        elif formats[name].kind is not None and not scheme.on_load:
            tensors |= with_scales(name, tensors, scheme, held[name].group if name in held else None)
    return tensors


def quantizable_modules(model: Decoder) -> set[str]:
    return {name for projection in projections(model) for name in projection.names}


def _format_of(part: list[str], formats: Mapping[str, Format], four_bit: Mapping[str, FourBit]) -> Format:
    found = {formats[name] for name in part if name in formats} or {Format()}
    if len(found) > 1:
        raise CheckpointError(
            f"The experts from {part[0]} to {part[-1]} are not all quantized alike. If only the shared experts differ, "
            "pass disable_shared_experts_fusion=True."
        )
    matrices = [four_bit[name] for name in part if name in four_bit]
    if not all(matrix.even for matrix in matrices):
        return Format()
    if all(matrix.order is None for matrix in matrices):
        return found.pop()
    return found.pop()._replace(order=b"".join(matrix.columns.tobytes() for matrix in matrices))


def _add_four_bit(
    tensors: dict[str, Tensor], four_bit: Mapping[str, FourBit], held: Mapping[str, Linear], layout: Layout
) -> None:
    for name, matrix in four_bit.items():
        parts = {"weight": matrix.floats()}
        if holder := held.get(name):
            parts = matrix.packed(holder.group, share_of(holder, layout))
            if holder.order is not None:
                parts["order"] = Derived(matrix.path, np.dtype(np.int32), matrix.shape[1:], matrix.columns.copy)
        tensors |= {f"{name}.{leaf}": part for leaf, part in parts.items()}

    # An expert's activations are made in the order that its `down` takes them in, so devices exchange none.
    for name, matrix in four_bit.items():
        if matrix.order is not None and isinstance(holder := held.get(name), StackedLinear) and holder.parts is None:
            prefix = name.removesuffix("down_proj")
            for key in (
                f"{prefix}{half}_proj.{leaf}" for half in ("gate", "up") for leaf in ("weight", "scales", "extra")
            ):
                if key in tensors and tensors[key].shape[:1] == matrix.order.shape:
                    tensors[key] = _with_rows(tensors[key], matrix.order)


def _with_rows(tensor: Tensor, rows: np.ndarray) -> Derived:
    return Derived(tensor.path, tensor.dtype, tensor.shape, lambda: read_whole(tensor)[rows])
