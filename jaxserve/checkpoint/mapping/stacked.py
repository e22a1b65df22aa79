"""Takes apart tensors that hold all of a layer's experts, and gives every tensor the name that the tables use."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxserve.checkpoint.io.lazy import LazyTensor, Tensor, read_whole
from jaxserve.checkpoint.io.stored import StoredTensor
from jaxserve.errors import CheckpointError
from jaxserve.models.layers.model import Model

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_bias|_blocks|_scales)")
_LEAVES = {"": ("weight", 3), "_bias": ("bias", 2), "_blocks": ("weight_blocks", 4), "_scales": ("weight_scale", 3)}
"""By the ending of a stack's name: that of an expert's tensor, and the stack's number of axes."""


class Unstacked(NamedTuple):
    """One expert's gate, up or down within a stack."""

    name: str
    expert: int
    rows: slice
    transposed: bool

    def of(self, expert: Any) -> Any:
        """From that expert's entry of the stack."""
        return (expert.T if self.transposed else expert)[self.rows]


def unstacked(model: Model, name: str, shape: tuple[int, ...]) -> Iterator[Unstacked]:
    """Nothing for a tensor that is no such stack. `name` is as the family's table spells it."""
    if not (match := _STACKED.fullmatch(name)):
        return
    (leaf, rank), parts = _LEAVES[match[3]], match[2].split("_")
    transposed = leaf == "weight" and len(shape) == rank and model.stack_is_transposed(match[2], shape)
    if len(shape) != rank or not math.prod(shape) or shape[1 + transposed] % len(parts):
        return
    each = shape[1 + transposed] // len(parts)
    for expert in range(shape[0]):
        for index, part in enumerate(parts):
            apart = slice(index * each, (index + 1) * each)
            rows = slice(index, None, len(parts)) if model.interleaves_experts else apart
            yield Unstacked(model.respelled(f"{match[1]}.{expert}.{part}_proj.{leaf}"), expert, rows, transposed)


def published_names(model: Model, tensors: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    """The tensors as the hub's checkpoints name them: other spellings replaced, and stacked experts taken apart."""
    published: dict[str, Tensor] = {}
    for stored_name, stored in tensors.items():
        own = model.respelled(stored_name)
        parts = [(part.name, _view(stored, part)) for part in unstacked(model, own, stored.shape)]
        for name, tensor in parts or [(own, stored)]:
            if published.setdefault(name, tensor) is not tensor:
                raise CheckpointError(f"The checkpoint holds {name} twice, in two layouts. Keep only one of them.")
    return published


def _view(stack: StoredTensor, part: Unstacked) -> Tensor:
    """Rows that lie together stay a view of the file. Others are picked from the whole expert when they are read."""
    offset = stack.offset + part.expert * (stack.nbytes // stack.shape[0])
    expert = dataclasses.replace(stack, offset=offset, shape=stack.shape[1:])
    shape = part.of(np.broadcast_to(0, expert.shape)).shape
    if part.transposed or part.rows.step not in (None, 1):
        return LazyTensor(stack.path, stack.dtype, shape, functools.partial(_picked, expert, part))
    return dataclasses.replace(
        expert, offset=offset + part.rows.start * (expert.nbytes // expert.shape[0]), shape=shape
    )


def _picked(expert: StoredTensor, part: Unstacked) -> np.ndarray:
    return part.of(read_whole(expert))
