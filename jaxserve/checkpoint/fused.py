"""Takes apart stored tensors that hold several projections. The parts are views of the file, and nothing is read."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

from flax import nnx

from jaxserve.checkpoint.names import pieces_of
from jaxserve.checkpoint.safetensors import Runs, StoredTensor
from jaxserve.errors import CheckpointError
from jaxserve.models.layers.fused import FusedTensors
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.model import Model
from jaxserve.models.layers.params import parameters

_REMEDY = "Check that config.json and the weights belong together and that the download is whole."

type Shapes = dict[str, tuple[int, ...]]


def split_fused(model: Model, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """`stored`, with each of the family's `fused_tensors` replaced by its parts, under their `tensor_names`."""
    tensors = dict(stored)
    for name, parts, blocks in _expected(model):
        apart = sorted(parts.keys() & tensors.keys())
        if name in tensors and apart:
            raise CheckpointError(f"The checkpoint holds both {name} and its part {apart[0]}. Keep only one layout.")
        if name in tensors:
            tensors.update(_split(name, tensors.pop(name), parts, blocks))
        elif not apart:
            raise CheckpointError(f"The checkpoint lacks {name}. {_REMEDY}")
    return tensors


def _expected(model: Model) -> Iterator[tuple[str, Shapes, int]]:
    """Each fused tensor's name, its parts in order, and the number of blocks that each hold some of every part."""
    table: FusedTensors = getattr(model, "fused_tensors", {})
    for path, module in nnx.iter_graph(model):
        fused = table.get(".".join("*" if isinstance(step, int) else str(step) for step in path))
        if fused is None or not isinstance(module, Linear):
            continue
        prefix = fused.prefix.replace("*", "{}").format(*(step for step in path if isinstance(step, int)))
        for (leaf,), param in parameters(module):
            parts = {piece.name: piece.shape for piece in pieces_of(model, (*path, leaf), param.shape)}
            yield f"{prefix}.{leaf}", parts, param.shape[0] // max(module.copies or [1]) if fused.by_head else 1


def _split(name: str, whole: StoredTensor, parts: Shapes, blocks: int) -> Iterator[tuple[str, StoredTensor]]:
    shapes = list(parts.values())
    implied = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    if whole.shape != implied:
        raise CheckpointError(
            f"{name} in {whole.path} has shape {list(whole.shape)}, but config.json implies {list(implied)}. {_REMEDY}"
        )
    offset = whole.offset
    for part, shape in parts.items():
        runs = Runs(math.prod(shape) // blocks, math.prod(implied) // blocks)
        yield part, dataclasses.replace(whole, offset=offset, shape=shape, runs=runs if blocks > 1 else None)
        offset += runs.length * whole.dtype.itemsize
