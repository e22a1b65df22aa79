"""Every 8-bit layout as the one that a `Linear` holds: values, and a scale for each group of a row.

Heads, embeddings, routers, MLA's `kv_b_proj` and vision towers are held as floats, whatever the checkpoint has.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from flax import nnx

from jaxserve.checkpoint.derived import Derived, Tensor, read_whole
from jaxserve.checkpoint.fused import fused_prefix
from jaxserve.checkpoint.names import pieces_of
from jaxserve.checkpoint.quantize import quantized
from jaxserve.checkpoint.schemes import Scheme
from jaxserve.errors import CheckpointError
from jaxserve.kernels.quantized import KINDS
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.moe import StackedLinear
from jaxserve.sharding.mesh import Layout

_KIND_OF = {np.dtype(dtype): kind for kind, dtype in KINDS.items()}
_FLOAT32 = np.dtype(np.float32)
_SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # Both multiply, despite the first one's name.
_FOR_ACTIVATIONS = ("input_scale", "input_zero_point", "activation_scale")  # Ours are scaled as they come.


def plan_quantized(scheme: Scheme, model: Decoder, layout: Layout) -> None:
    """Before there are tensors to look at: gives quantized shapes to the projections that the settings cover."""
    for linear, names in _projections(model):
        if not any(map(scheme.skips, {names[0], names[-1]})):
            _store_as(linear, scheme.kind, scheme, layout)


def decode_quantized(scheme: Scheme, model: Decoder, layout: Layout, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Corrects the plan where the tensors differ from it, and returns them as the model's parameters take them."""
    tensors = dict(stored)
    held: dict[str, int] = {}  # Each matrix that stays quantized, and the inputs that share a scale in memory.
    for linear, names in _projections(model):
        if linear.kind is None:
            continue
        found = [tensors.get(f"{name}.weight") for name in names]
        kinds = {_KIND_OF.get(tensor.dtype) for tensor in found if tensor is not None}
        if len(kinds) > 1 and isinstance(linear, StackedLinear):
            raise CheckpointError(
                f"The experts from {names[0]} to {names[-1]} are not all quantized alike. If only the shared experts "
                "differ, pass disable_shared_experts_fusion=True."
            )
        if not scheme.on_load:
            _store_as(linear, kinds.pop() if len(kinds) == 1 else None, scheme, layout)
        if linear.scales is not None:
            held |= dict.fromkeys(names, linear.weight.shape[-1] // linear.scales.shape[-1])

    for name in [name.removesuffix(".weight") for name in stored if name.endswith(".weight")]:
        weight = stored[f"{name}.weight"]
        if weight.dtype in _KIND_OF and not model.ignores(f"{name}.weight") and not scheme.on_load:
            tensors |= _with_scales(name, tensors, scheme, held.get(name))
        elif name in held and weight.dtype.itemsize > 1 and len(weight.shape) == 2:
            pair = quantized(f"{name}.weight", weight, scheme.kind, weight.shape[1] // held[name])
            tensors[f"{name}.weight"], tensors[f"{name}.scales"] = pair
    return tensors


def quantizable_modules(model: Decoder) -> set[str]:
    return {name for _, names in _projections(model) for name in names}


def _projections(model: Decoder) -> Iterator[tuple[Linear, list[str]]]:
    """Each projection that can be quantized, and the checkpoint's modules that it is made of."""
    for path, module in nnx.iter_graph(model):
        if isinstance(module, Linear) and module.quantizable and path[0] == "layers":
            pieces = pieces_of(model, (*path, "weight"), module.weight.shape)
            fused = fused_prefix(model, path)
            yield module, [fused] if fused else [piece.name.removesuffix(".weight") for piece in pieces]


def _store_as(linear: Linear, kind: str | None, scheme: Scheme, layout: Layout) -> None:
    """A group lies within one block of the checkpoint and one device's share, so edge blocks need no special case."""
    share = math.prod(linear.input_shape) // layout.shares(linear.input_axes[0])
    linear.store_as(kind, math.gcd(share, scheme.block[1] if scheme.block else 0))


def _with_scales(name: str, tensors: dict[str, Tensor], scheme: Scheme, group: int | None) -> dict[str, Tensor]:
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


def read_scales(name: str, tensor: Tensor) -> np.ndarray:
    stored = read_whole(tensor)
    if stored.dtype.name in ("uint8", "float8_e8m0fnu"):  # UE8M0: the exponent alone.
        stored = np.where(stored.view(np.uint8) == 255, np.nan, 2.0 ** (stored.view(np.uint8).astype(int) - 127))
    if stored.dtype.kind in "iub" or not np.isfinite(scales := stored.astype(np.float32)).all():
        raise CheckpointError(f"{name} in {tensor.path} does not hold finite floats. Download or quantize it again.")
    return scales
