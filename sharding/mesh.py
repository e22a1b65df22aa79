"""The device mesh and the one table that maps logical axes onto it. A single device is a mesh of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

type Axes = tuple[str | None, ...]
"""A logical name for each dimension of an array. `None` is never split."""

_RULES: dict[str | None, str | None] = {
    None: None,
    "groups": "data",  # Data-parallel groups, each with its own requests and pages.
    "embed": None,
    "vocab": "tensor",
    "heads": "tensor",
    "mlp": "tensor",
    "experts": None,
}


@dataclass(frozen=True)
class Layout:
    mesh: Mesh

    @classmethod
    def over(cls, devices: Sequence[jax.Device]) -> "Layout":
        """One group, tensor-parallel over `devices`."""
        return cls(Mesh(np.array(devices).reshape(1, -1), ("data", "tensor"), axis_types=(AxisType.Auto,) * 2))

    @property
    def devices(self) -> list[jax.Device]:
        return list(self.mesh.devices.flat)

    def spec(self, *axes: str | None) -> PartitionSpec:
        return PartitionSpec(*(_RULES[axis] for axis in axes))

    def mesh_axes(self, *axes: str | None) -> tuple[str, ...]:
        """The mesh axes that split any of these."""
        return tuple(name for axis in axes if (name := _RULES[axis]) is not None)

    def sharding(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(*axes))

    def map[F: Callable[..., Any]](self, body: F, inputs: Sequence[Axes], outputs: Axes) -> F:
        """`body`, run by each device on its share of the arguments. All of its results have the same axes."""
        return jax.shard_map(
            body,
            mesh=self.mesh,
            in_specs=tuple(self.spec(*axes) for axes in inputs),
            out_specs=self.spec(*outputs),
            check_vma=False,  # Custom kernels do not say how their results vary over the mesh.
        )


def for_one_group(*arguments: Any) -> Any:
    """In a `Layout.map` body: the arguments without their leading axis, which holds only this device's group."""
    return jax.tree.map(lambda array: array[0], arguments)
