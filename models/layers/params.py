"""Declaring parameters. A module is built with shapes alone, and a loader puts the arrays in.

So the config, the memory and the kernels are all checked before any weight is downloaded. Each parameter names its
logical axes, which the table in `sharding/mesh.py` maps to the devices.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.sharding.mesh import Axes, Layout


class NonTrainable(nnx.Variable):
    """A stored value that is not trained, so gradients pass it by."""


def declare(
    shape: tuple[int, ...],
    dtype: DTypeLike,
    axes: Axes,
    *,
    std: float,
    mean: float = 0.0,
    kind: type[nnx.Variable] = nnx.Param,
) -> nnx.Variable:
    """A parameter with no value yet. `mean` and `std` are those of its random value under `load_format="dummy"`."""
    return kind(jax.ShapeDtypeStruct(shape, dtype), logical_axes=axes, dummy=(mean, std))


def value_of(parameter: nnx.Variable | None) -> Any:
    return None if parameter is None else parameter[...]


def cache_scales(fp8: bool) -> nnx.Variable | None:
    """What an FP8 cache divides the keys and the values by."""
    return declare((2,), jnp.float32, (None,), mean=1.0, std=0.0, kind=NonTrainable) if fp8 else None


def parameters(model: nnx.Module) -> Iterator[tuple[tuple[Any, ...], nnx.Variable]]:
    """Every parameter with its path, such as `("layers", 0, "mlp", "down", "weight")`."""
    return ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable))


def parameter_types(model: Any, layout: Layout) -> list[jax.ShapeDtypeStruct]:
    """The shapes and shardings of `jax.tree.leaves(model)`."""
    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return [jax.ShapeDtypeStruct(p.shape, p.dtype, sharding=layout.sharding(*p.logical_axes)) for p in leaves]


def weight_bytes(model: nnx.Module) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))
