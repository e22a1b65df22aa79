"""Quantizing a float checkpoint's tensors: to 8 bits, symmetrically, with a scale for each row."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxserve.checkpoint.io.lazy import LazyTensor, Tensor, read_whole
from jaxserve.checkpoint.io.stored import StoredTensor
from jaxserve.checkpoint.mapping.stacked import published_names
from jaxserve.errors import CheckpointError
from jaxserve.kernels.weight_formats import EightBit
from jaxserve.models.layers.model import Model


def quantized(name: str, weight: Tensor, format: EightBit, groups: int = 1) -> tuple[LazyTensor, LazyTensor]:
    """The values, and each row's scale repeated for its `groups`. Nothing is read until they are."""
    most = np.float32(format.largest)

    def with_scales() -> tuple[np.ndarray, np.ndarray]:
        matrix = read_whole(weight).astype(np.float32)
        if not np.isfinite(largest := np.abs(matrix).max(1, keepdims=True)).all():
            raise CheckpointError(f"{name} holds NaN or infinity, so it cannot be quantized. Check the checkpoint.")
        return matrix, np.maximum(largest, np.float32(1e-30)) / most

    def values() -> np.ndarray:
        numbers = np.clip(np.divide(*with_scales()), -most, most)
        return (numbers.round() if _holds_integers(format) else numbers).astype(format.value_dtype)

    return (
        LazyTensor(weight.path, format.value_dtype, weight.shape, values),
        LazyTensor(
            weight.path, np.dtype(np.float32), (weight.shape[0], groups), lambda: with_scales()[1].repeat(groups, 1)
        ),
    )


def _holds_integers(format: EightBit) -> bool:
    return np.issubdtype(format.value_dtype, np.integer)


def as_compressed_tensors(
    model: Model, stored: Mapping[str, StoredTensor], modules: Collection[str], format: EightBit
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors with these `modules` quantized, and the `quantization_config` that tells other engines so."""
    tensors: dict[str, Tensor] = {}
    floats = {"lm_head"}  # A tied head has no tensor to find it by.
    for stored_name, whole in stored.items():
        for name, tensor in published_names(model, {stored_name: whole}).items():
            own_name = stored_name if tensor is whole else name  # Stacked experts are written one by one.
            tensors[own_name] = tensor
            if name.endswith(".weight") and len(tensor.shape) == 2:
                if name.removesuffix(".weight") in modules:
                    tensors[own_name], tensors[f"{own_name}_scale"] = quantized(own_name, tensor, format)
                else:
                    floats.add(own_name.removesuffix(".weight"))
    number = "int" if _holds_integers(format) else "float"
    weights = {"num_bits": 8, "type": number, "strategy": "channel", "symmetric": True, "dynamic": False}
    return tensors, {
        "quant_method": "compressed-tensors",
        "format": f"{number}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": f"{number}-quantized"}},
        "ignore": sorted(floats),
    }
