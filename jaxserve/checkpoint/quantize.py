"""Quantizing a float checkpoint's tensors: to 8 bits, symmetrically, with a scale for each row."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxserve.checkpoint.derived import Derived, Tensor, read_whole
from jaxserve.checkpoint.names import published_names
from jaxserve.checkpoint.safetensors import StoredTensor
from jaxserve.errors import CheckpointError
from jaxserve.kernels.quantized import FP8_MAX, KINDS
from jaxserve.models.layers.model import Model


def quantized(name: str, weight: Tensor, kind: str, groups: int = 1) -> tuple[Derived, Derived]:
    """The values, and each row's scale repeated for its `groups`. Nothing is read until they are."""
    most = np.float32(FP8_MAX if kind == "fp8" else 127)

    def with_scales() -> tuple[np.ndarray, np.ndarray]:
        matrix = read_whole(weight).astype(np.float32)
        if not np.isfinite(largest := np.abs(matrix).max(1, keepdims=True)).all():
            raise CheckpointError(f"{name} holds NaN or infinity, so it cannot be quantized. Check the checkpoint.")
        return matrix, np.maximum(largest, np.float32(1e-30)) / most

    def values() -> np.ndarray:
        numbers = np.clip(np.divide(*with_scales()), -most, most)
        return (numbers if kind == "fp8" else numbers.round()).astype(KINDS[kind])

    return (
        Derived(weight.path, np.dtype(KINDS[kind]), weight.shape, values),
        Derived(
            weight.path, np.dtype(np.float32), (weight.shape[0], groups), lambda: with_scales()[1].repeat(groups, 1)
        ),
    )


def as_compressed_tensors(
    model: Model, stored: Mapping[str, StoredTensor], modules: Collection[str], kind: str
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors with these `modules` quantized, and the `quantization_config` that tells other engines so."""
    tensors: dict[str, Tensor] = {}
    floats = {"lm_head"}  # A tied head has no tensor to find it by.
    for stored_name, whole in stored.items():
        parts = published_names(model, {stored_name: whole})
        for name, tensor in parts.items():
            own_name = stored_name if len(parts) == 1 else name  # Stacked experts are written one by one.
            tensors[own_name] = tensor
            if name.endswith(".weight") and len(tensor.shape) == 2:
                if name.removesuffix(".weight") in modules:
                    tensors[own_name], tensors[f"{own_name}_scale"] = quantized(own_name, tensor, kind)
                elif not model.ignores(name):
                    floats.add(own_name.removesuffix(".weight"))
    number = "float" if kind == "fp8" else "int"
    weights = {"num_bits": 8, "type": number, "strategy": "channel", "symmetric": True, "dynamic": False}
    return tensors, {
        "quant_method": "compressed-tensors",
        "format": f"{number}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": f"{number}-quantized"}},
        "ignore": sorted(floats),
    }
