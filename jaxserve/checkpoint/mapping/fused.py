"""Takes apart stored tensors that hold several projections. The parts are views of the file, and nothing is read."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx

from jaxserve.checkpoint.io.lazy import LazyTensor, Tensor
from jaxserve.checkpoint.io.stored import Runs
from jaxserve.checkpoint.mapping.names import pieces_of
from jaxserve.errors import CheckpointError
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.model import Fused, FusedTensors, Model
from jaxserve.models.layers.params import parameters

_REMEDY = "Check that config.json and the weights belong together and that the download is whole."

type Shapes = dict[str, tuple[int, ...]]


def split_fused(model: Model, stored: Mapping[str, Tensor], partial: bool = False) -> dict[str, Tensor]:
    """`stored`, with each of the family's `fused_tensors` replaced by its parts, under their `tensor_names`."""
    tensors = dict(stored)
    for name, parts, blocks in fused_parts(model):
        apart = sorted(parts.keys() & tensors.keys())
        if name in tensors and apart:
            raise CheckpointError(f"The checkpoint holds both {name} and its part {apart[0]}. Keep only one layout.")
        if name in tensors:
            tensors.update(_split(name, tensors.pop(name), parts, blocks))
        elif not apart and not partial:
            raise CheckpointError(f"The checkpoint lacks {name}. {_REMEDY}")
    return tensors


def fused_prefix(model: Model, path: Sequence[Any]) -> str | None:
    """The one tensor that holds all of this module, without its `.weight`; None if the checkpoint has the parts."""
    fused = _entry(model, path)
    return fused and fused.prefix.replace("*", "{}").format(*(step for step in path if isinstance(step, int)))


def fused_blocks(model: Model, path: Sequence[Any], linear: Linear) -> int:
    """The runs of that tensor's rows that each hold some of every part."""
    fused = _entry(model, path)
    return linear.output_shape[0] // max(linear.copies or [1]) if fused and fused.by_head else 1


def _entry(model: Model, path: Sequence[Any]) -> Fused | None:
    table: FusedTensors = getattr(model, "fused_tensors", {})
    return table.get(".".join("*" if isinstance(step, int) else str(step) for step in path))


def fused_parts(model: Model) -> Iterator[tuple[str, Shapes, int]]:
    """Each fused tensor's name, its parts in order, and the number of blocks that each hold some of every part."""
    for path, module in nnx.iter_graph(model):
        fused, prefix = _entry(model, path), fused_prefix(model, path)
        if fused is None or not isinstance(module, Linear):
            continue
        for (leaf,), param in parameters(module):
            parts = {piece.name: piece.shape for piece in pieces_of(model, (*path, leaf), param.shape)}
            yield f"{prefix}.{leaf}", parts, fused_blocks(model, path, module)


def _split(name: str, whole: Tensor, parts: Shapes, blocks: int) -> Iterator[tuple[str, Tensor]]:
    if name.endswith(".order"):  # It describes the columns, which all parts have.
        yield from ((part, whole) for part in parts)
        return
    shapes = list(parts.values())
    implied = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    if whole.shape != implied:
        raise CheckpointError(
            f"{name} in {whole.path} has shape {list(whole.shape)}, but config.json implies {list(implied)}. {_REMEDY}"
        )
    if isinstance(whole, LazyTensor):
        ends = list(itertools.accumulate(shape[0] // blocks for shape in shapes))
        for (part, shape), start, end in zip(parts.items(), [0, *ends], ends, strict=False):
            compute = functools.partial(_rows_of_each_block, whole, blocks, slice(start, end))
            yield part, LazyTensor(whole.path, whole.dtype, shape, compute)
        return
    offset = whole.offset
    for part, shape in parts.items():
        runs = Runs(math.prod(shape) // blocks, math.prod(implied) // blocks)
        yield part, dataclasses.replace(whole, offset=offset, shape=shape, runs=runs if blocks > 1 else None)
        offset += runs.length * whole.dtype.itemsize


def _rows_of_each_block(whole: LazyTensor, blocks: int, rows: slice) -> np.ndarray:
    return whole.compute().reshape(blocks, -1, *whole.shape[1:])[:, rows].reshape(-1, *whole.shape[1:])
