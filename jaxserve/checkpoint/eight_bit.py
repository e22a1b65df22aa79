"""Every 8-bit layout as the one that a `Linear` holds: values, and a scale for each group of a row."""

import math

import numpy as np

from jaxserve.checkpoint.derived import Derived, Tensor, read_scales, read_whole
from jaxserve.checkpoint.schemes import Scheme
from jaxserve.errors import CheckpointError
from jaxserve.kernels.quantized import KINDS

KIND_OF = {np.dtype(dtype): kind for kind, dtype in KINDS.items()}
_FLOAT32 = np.dtype(np.float32)
_SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # Both multiply, despite the first one's name.
_FOR_ACTIVATIONS = ("input_scale", "input_zero_point", "activation_scale")  # Ours are scaled as they come.


def with_scales(name: str, tensors: dict[str, Tensor], scheme: Scheme, group: int | None) -> dict[str, Tensor]:
    """Takes a matrix's scales out of `tensors`, and returns what replaces them. Without `group`, that is floats."""
    weight = tensors[f"{name}.weight"]
    given = [key for key in (f"{name}.{leaf}" for leaf in _SCALE_NAMES) if key in tensors]
    if len(given) != 1 or len(weight.shape) != 2:
        raise CheckpointError(
            f"{name}.weight is stored as {weight.dtype}{list(weight.shape)}, so it must be a matrix with exactly one "
            f"of {name}.{' and '.join(_SCALE_NAMES)}. Check that the download is whole."
        )
    scale, (rows, columns) = tensors.pop(given[0]), weight.shape
    if (zero := tensors.pop(f"{name}.weight_zero_point", None)) is not None and read_whole(zero).astype(int).any():
        raise CheckpointError(f"{name}.weight_zero_point is not zero. Use a checkpoint with symmetric 8-bit weights.")
    for leaf in _FOR_ACTIVATIONS:
        tensors.pop(f"{name}.{leaf}", None)

    # From the settings, never from the shapes: with partial blocks, dividing them gives another size.
    block = scheme.block or ((rows, columns) if math.prod(scale.shape) == 1 else (1, columns))
    grid = (-(-rows // block[0]), -(-columns // block[1]))
    if [size for size in scale.shape if size != 1] != [size for size in grid if size != 1]:
        raise CheckpointError(
            f"{given[0]} has shape {list(scale.shape)}, but {rows} x {columns} weights in blocks of {block[0]} x "
            f"{block[1]} need {list(grid)}. Check that config.json and the weights belong together."
        )

    def scales_every(step: int) -> np.ndarray:
        numbers = read_scales(given[0], scale).reshape(grid)
        return numbers[np.ix_(np.arange(rows) // block[0], np.arange(0, columns, step) // block[1])]

    if group is not None:
        return {f"{name}.scales": Derived(scale.path, _FLOAT32, (rows, columns // group), lambda: scales_every(group))}
    floats = Derived(
        weight.path, _FLOAT32, weight.shape, lambda: read_whole(weight).astype(np.float32) * scales_every(1)
    )
    return {f"{name}.weight": floats}
