"""Weights of only zeros, which is how the part of a file that was never written reads."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxserve.checkpoint.io.lazy import Tensor, read_whole
from jaxserve.checkpoint.io.stored import StoredTensor
from jaxserve.checkpoint.io.streaming import blocks_of
from jaxserve.errors import CheckpointError
from jaxserve.models.layers.model import Model

type Place = tuple[Any, ...]
"""A parameter's path in the model."""

_RESULTS = {("attention", "out"): ("mlp", "down"), ("mlp", "down"): ("attention", "out")}
_TORN_BYTES = 256


def has_values(array: np.ndarray) -> bool:
    """The first row nearly always settles it."""
    return array.size > 0 and bool((array[(0,) * (array.ndim - 1)] != 0).any() or (array != 0).any())


def refuse_zeros(model: Model, suspects: Mapping[str, Place], tensors: Mapping[str, Tensor]) -> None:
    """`suspects` are the tensors of which some device's share holds only zeros."""
    zeros = {
        name: place for name, place in suspects.items() if place[-1] in ("weight", "scales") and _is_zero(tensors[name])
    }
    if not zeros:
        return
    modules = {place[:-1] for place in zeros.values()}
    ends = {(t.path, t.offset + t.nbytes): t for t in tensors.values() if type(t) is StoredTensor and t.runs is None}
    for name, place in zeros.items():
        tensor = tensors[name]
        before = ends.get((tensor.path, tensor.offset)) if isinstance(tensor, StoredTensor) else None
        if (len(tensor.shape) > 1 and not _may_be_zero(model, place[:-1], modules)) or (before and _is_torn(before)):
            raise CheckpointError(
                f"{name} in {tensor.path} holds only zeros, as a file does that was not written to its end. "
                "Save, download or copy it again."
            )


def _may_be_zero(model: Model, module: Place, zero_modules: set[Place]) -> bool:
    """Real checkpoints have unused token types, new routers, padded or dead experts, and layers that were inserted
    with both of their results zero, so as to change nothing.
    """
    if module == ("types",):
        return True
    if module[0] != "layers":
        return False
    if module[2] == "mlp" and getattr(model.layers[module[1]].mlp, "experts_per_token", 0):  # type: ignore[attr-defined]
        return True
    return module[2:] in _RESULTS and (*module[:2], *_RESULTS[module[2:]]) in zero_modules


def _is_zero(tensor: Tensor) -> bool:
    if not isinstance(tensor, StoredTensor):  # It may be computed whole for each block.
        return not has_values(read_whole(tensor))
    return not any(has_values(block) for _, block in blocks_of(tensor))


def _is_torn(tensor: StoredTensor) -> bool:
    """Whether zeros begin within this tensor and run to its end. Those that were meant begin where a tensor does."""
    count = _TORN_BYTES // tensor.dtype.itemsize
    if math.prod(tensor.shape) <= count:
        return False
    end = replace(tensor, offset=tensor.offset + tensor.nbytes - _TORN_BYTES, shape=(count,))
    return _is_zero(end) and not _is_zero(tensor)
