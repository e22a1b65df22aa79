"""Puts values into a model's parameters: from stored tensors, or at random."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxserve.checkpoint.io.lazy import Tensor
from jaxserve.checkpoint.mapping.names import Piece, pieces_of
from jaxserve.checkpoint.mapping.zeros import Place, has_values, refuse_zeros
from jaxserve.errors import CheckpointError
from jaxserve.kernels.weight_formats import FORMATS
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.model import Model
from jaxserve.models.layers.params import parameters, weight_bytes
from jaxserve.progress import progress_bar
from jaxserve.sharding.mesh import Layout

type Bounds = tuple[range, ...]
"""The indices of a parameter that one device holds."""

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_EIGHT_BIT = {dtype.name for format in FORMATS.values() for dtype in (format.value_dtype, format.scale_view) if dtype}
_REMEDY = "Check that config.json and the weights belong together and that the download is whole."


def load_weights(model: Model, tensors: Mapping[str, Tensor], layout: Layout) -> None:
    """Checks every name and shape, then reads one device's share of one parameter at a time, and only this host's."""
    plan = [(path, param, list(pieces_of(model, path, param.shape))) for path, param in parameters(model)]
    _check(model, {piece.name: (piece, param.dtype) for _, param, pieces in plan for piece in pieces}, tensors)
    bar = progress_bar(weight_bytes(model), "Loading", unit="B", unit_scale=True)
    zeros: dict[str, Place] = {}

    def read(path: Place, param: nnx.Variable, pieces: list[Piece], bounds: Bounds) -> np.ndarray:
        shard = np.empty([len(bound) for bound in bounds], param.dtype)
        # 8-bit values are held as their bits, and must not be converted on the way.
        target = shard.view(tensors[pieces[0].name].dtype) if shard.dtype == np.uint8 else shard
        overlaps = [(piece.name, part) for piece in pieces if (part := piece.within(param.shape, bounds, target))]
        list(threads.map(operator.call, [read for name, part in overlaps for read in tensors[name].reads(*part)]))
        zeros.update({name: path for name, part in overlaps if not has_values(part.target)})
        return shard

    with ThreadPoolExecutor(8, "jaxserve-read") as threads, bar:
        for path, param, pieces in plan:
            _fill(param, layout, functools.partial(read, path, param, pieces))
            bar.update(param.size * param.dtype.itemsize)
    refuse_zeros(model, zeros, tensors)


def _fill(param: nnx.Variable, layout: Layout, make: Callable[[Bounds], Any]) -> None:
    """Makes each share that this host's devices own, once, and puts it on those that own it."""
    sharding = layout.sharding(*param.logical_axes)
    owners: dict[Bounds, list[jax.Device]] = {}
    for device, index in sharding.addressable_devices_indices_map(param.shape).items():
        bounds = tuple(range(size)[part] for size, part in zip(param.shape, index or (), strict=True))
        owners.setdefault(bounds, []).append(device)
    shards = []
    for bounds, devices in owners.items():
        shards += jax.block_until_ready(jax.device_put([make(bounds)] * len(devices), devices))
    param.set_value(jax.make_array_from_single_device_arrays(param.shape, sharding, shards))


def _check(model: Model, wanted: Mapping[str, tuple[Piece, np.dtype]], tensors: Mapping[str, Tensor]) -> None:
    if missing := [name for name in wanted if name not in tensors]:
        raise CheckpointError(f"The checkpoint lacks {_listed(missing)}. {_REMEDY}")
    for piece, dtype in wanted.values():
        stored = tensors[piece.name]
        if stored.shape != piece.shape:
            raise CheckpointError(
                f"{piece.name} in {stored.path} has shape {list(stored.shape)}, but config.json implies "
                f"{list(piece.shape)}. {_REMEDY}"
            )
        if stored.dtype != dtype and stored.dtype.name not in (_EIGHT_BIT if dtype == np.uint8 else _FLOATS):
            raise CheckpointError(
                f"{piece.name} is stored as {stored.dtype}, which needs scales, and config.json describes no such "
                "quantization. Restore its quantization_config and scales."
            )
    unused = {name for name in tensors.keys() - wanted.keys() if not model.ignores(name)}
    if unused:
        raise CheckpointError(f"The model has no place for {_listed(sorted(unused))}. {_REMEDY}")


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")


def randomize_weights(model: nnx.Module, layout: Layout) -> None:
    """Makes random weights on the device, the same each time. Zeros would run faster than real weights do."""

    def draw(number: int, param: nnx.Variable, dtype: Any, bounds: Bounds) -> jax.Array:
        seed = hash((number, *(bound.start for bound in bounds))) % 2**31
        return random_values(tuple(map(len, bounds)), dtype, seed, *param.dummy).view(param.dtype)

    def dtype_of(path: Place, param: nnx.Variable) -> Any:
        module = modules[path[:-1]]
        packing = module.format if path[-1] == "weight" and isinstance(module, Linear) else None
        return param.dtype if packing is None else packing.value_dtype

    def compile_for(kind: tuple[tuple[int, ...], Any]) -> None:
        with jax.default_device(layout.local_devices[0]):
            random_values.lower(*kind, 0, 0.0, 1.0).compile()

    modules = dict(nnx.iter_graph(model))
    plan = [(param, dtype_of(path, param)) for path, param in parameters(model)]
    kinds = {(layout.sharding(*param.logical_axes).shard_shape(param.shape), dtype) for param, dtype in plan}
    with ThreadPoolExecutor(8, "jaxserve-read") as threads:  # Compiling takes longer than drawing.
        list(threads.map(compile_for, kinds))
    with jax.default_device(layout.local_devices[0]):
        for number, (param, dtype) in enumerate(plan):
            _fill(param, layout, functools.partial(draw, number, param, dtype))


@functools.partial(jax.jit, static_argnums=(0, 1))
def random_values(shape: tuple[int, ...], dtype: np.dtype, seed: int, mean: float, std: float) -> jax.Array:
    def block(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return (mean + std * jax.random.uniform(key, shape, jnp.float32, -(3**0.5), 3**0.5)).astype(dtype)

    key = jax.random.key(seed, impl="rbg")  # XLA's own generator, which compiles quickly.
    if len(shape) < 3 or math.prod(shape) < 2**28:
        return block(key, shape)
    # Expert by expert: the random bits of a whole stack would take twice its memory.
    return jax.lax.map(lambda key: block(key, shape[1:]), jax.random.split(key, shape[0]))
