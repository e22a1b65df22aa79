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

    def sharding(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(*axes))

    def map[F: Callable[..., Any]](self, body: F, inputs: Sequence[Axes], outputs: Axes | list[Axes]) -> F:
        """`body`, run by each device on its share of the arguments. A list of `outputs` is for a tuple of results."""
        return jax.shard_map(
            body,
            mesh=self.mesh,
            in_specs=tuple(self.spec(*axes) for axes in inputs),
            out_specs=tuple(self.spec(*axes) for axes in outputs) if isinstance(outputs, list) else self.spec(*outputs),
            check_vma=False,  # Custom kernels do not say how their results vary over the mesh.
        )
