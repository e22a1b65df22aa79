"""Every 8-bit layout as the one that a `Linear` holds: values, and a scale for each group of a row."""

import functools
import math
import re
from collections.abc import Callable

import numpy as np

from jaxserve.checkpoint.derived import Derived, Tensor, read_scales, read_whole
from jaxserve.checkpoint.schemes import Scheme
from jaxserve.errors import CheckpointError
from jaxserve.kernels.quantized import KINDS

KIND_OF = {np.dtype(dtype): kind for kind, dtype in KINDS.items()}
_FLOAT32 = np.dtype(np.float32)
_SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # Both multiply, despite the first one's name.
_FOR_ACTIVATIONS = ("input_scale", "input_zero_point", "activation_scale")  # Ours are scaled as they come.
_STACKED_SCALES = re.compile(r"(.*\.experts)\.(gate_up|down)_proj_scale_inv")


def unstack_scales(tensors: dict[str, Tensor], scheme: Scheme) -> None:
    """Gives each expert its own scales, where transformers saved them in one stack like the weights."""
    for match in filter(None, map(_STACKED_SCALES.fullmatch, list(tensors))):
        stack, parts = tensors.pop(match[0]), match[2].split("_")
        first = tensors.get(f"{match[1]}.0.{parts[0]}_proj.weight")
        halved = len(parts) == 2 and len(stack.shape) == 3 and stack.shape[1] > 1
        straddles = halved and first and (stack.shape[1] % 2 or first.shape[0] % (scheme.block or (1,))[0])
        if first is None or len(stack.shape) != 3 or straddles:
            raise CheckpointError(
                f"{match[0]} has shape {list(stack.shape)}, but must hold a grid for each stacked expert, with no "
                "block in both gate and up. Use a checkpoint that stores its experts one by one."
            )
        read = functools.cache(functools.partial(read_scales, match[0], stack))
        shape = (stack.shape[1] // (1 + halved), stack.shape[2])
        for expert, part in np.ndindex(stack.shape[0], len(parts)):
            compute = functools.partial(_block_of, read, expert, part * halved * shape[0], shape[0])
            name = f"{match[1]}.{expert}.{parts[part]}_proj.weight_scale_inv"
            tensors[name] = Derived(stack.path, _FLOAT32, shape, compute)


def _block_of(read: Callable[[], np.ndarray], expert: int, start: int, rows: int) -> np.ndarray:
    return read()[expert, start : start + rows]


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
