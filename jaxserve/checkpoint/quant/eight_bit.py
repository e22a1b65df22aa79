"""Every 8-bit layout as the one that a `Linear` holds: values, and a scale for each group of a row."""

import functools
import math
import re
from collections.abc import Callable

import numpy as np

from jaxserve.checkpoint.io.lazy import LazyRows, LazyTensor, Tensor, read_scales, read_whole
from jaxserve.checkpoint.quant.four_bit import ModuleTensors
from jaxserve.checkpoint.quant.schemes import Scheme
from jaxserve.errors import CheckpointError
from jaxserve.kernels.weight_formats import FORMATS, EightBit

FORMAT_OF_DTYPE = {format.value_dtype: format for format in FORMATS.values() if isinstance(format, EightBit)}
_FLOAT32 = np.dtype(np.float32)
_SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # Both multiply, despite the first one's name.
_FOR_ACTIVATIONS = ("input_scale", "input_zero_point", "activation_scale")  # Ours are scaled as they come.
_STACKED_SCALES = re.compile(r"(.*\.experts)\.(gate_up|down)_proj_scale_inv")


def unstack_scales(tensors: dict[str, Tensor], scheme: Scheme, respelled: Callable[[str], str]) -> None:
    """Gives each expert its own scales, where transformers saved them in one stack like the weights."""
    for match in filter(None, map(_STACKED_SCALES.fullmatch, list(tensors))):
        stack, parts = tensors.pop(match[0]), match[2].split("_")
        first = tensors.get(respelled(f"{match[1]}.0.{parts[0]}_proj.weight"))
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
            name = respelled(f"{match[1]}.{expert}.{parts[part]}_proj.weight_scale_inv")
            tensors[name] = LazyTensor(stack.path, _FLOAT32, shape, compute)


def _block_of(read: Callable[[], np.ndarray], expert: int, start: int, rows: int) -> np.ndarray:
    return read()[expert, start : start + rows]


def unpack_words(tensors: dict[str, Tensor]) -> None:
    """Gives plain int8 tensors in place of compressed-tensors' `pack-quantized` ones, which have four to an int32."""
    for name in [name.removesuffix(".weight_packed") for name in tensors if name.endswith(".weight_packed")]:
        module = ModuleTensors(name, tensors)
        rows, columns = read_whole(module.take("weight_shape", ("int32", "int64"), 2)).tolist()
        words = module.take("weight_packed", ("int32",), rows, -(-columns // 4))
        unpack = functools.partial(_unpacked_rows, words, columns)
        tensors[f"{name}.weight"] = LazyRows.of(words.path, np.int8, (rows, columns), unpack)
        if (zeros := tensors.get(key := f"{name}.weight_zero_point")) is not None and zeros.dtype == np.int32:
            down = read_whole(module.take("weight_zero_point", ("int32",), -(-rows // 4), None))
            values = _signed_bytes(down.T)[:, :rows].T
            tensors[key] = LazyTensor(zeros.path, values.dtype, values.shape, values.copy)


def _unpacked_rows(words: Tensor, columns: int, start: int, stop: int) -> np.ndarray:
    block = np.empty((stop - start, words.shape[1]), np.int32)
    for read in words.reads(block, words.shape, (start, 0)):
        read()
    return _signed_bytes(block)[:, :columns]


def _signed_bytes(words: np.ndarray) -> np.ndarray:
    """Each is stored plus 128."""
    return (np.ascontiguousarray(words).view(np.uint8) ^ 128).view(np.int8)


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
    zero, module = tensors.pop(f"{name}.weight_zero_point", None), ModuleTensors(name, tensors)
    if not scheme.symmetric and (zero is None or math.prod(zero.shape) != math.prod(scale.shape)):
        raise module.refuse("weight_zero_point", "does not hold a zero for each scale")
    if scheme.symmetric and zero is not None and read_whole(zero).astype(int).any():
        raise module.refuse("weight_zero_point", "is not zero, though the settings say that the weights are symmetric")
    has_order = scheme.scattered or "weight_g_idx" in module
    group_of = module.group_of("weight_g_idx", scheme, columns) if has_order else None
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

    def spread(numbers: np.ndarray, step: int = 1) -> np.ndarray:
        """One of the grid's numbers for every `step` columns of each row."""
        groups = np.arange(0, columns, step) // block[1] if group_of is None else group_of[::step]
        return numbers.reshape(grid)[np.ix_(np.arange(rows) // block[0], groups)]

    def floats() -> np.ndarray:
        values = read_whole(weight).astype(np.float32)
        if zero is not None and not scheme.symmetric:
            values -= spread(read_whole(zero))
        return values * spread(read_scales(given[0], scale))

    if group is None:
        return {f"{name}.weight": LazyTensor(weight.path, _FLOAT32, weight.shape, floats)}
    shape = (rows, columns // group)
    return {
        f"{name}.scales": LazyTensor(scale.path, _FLOAT32, shape, lambda: spread(read_scales(given[0], scale), group))
    }
