"""The device mesh and the one table that maps logical axes onto it. A single device is a mesh of one.

Attention sees the devices as data-parallel groups, each tensor-parallel inside. Experts see the same devices as
expert-parallel sets, each of which splits its experts' width. The mesh has an axis for each overlap of the two views.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxserve.errors import InvalidArgumentError

type Axes = tuple[str | None, ...]
"""A logical name for each dimension of an array. `None` is never split."""

BETWEEN_EXPERTS = "data_and_expert"
"""The mesh axis along which devices have both other tokens and other experts."""
_MESH_AXES = (BETWEEN_EXPERTS, "data", "expert", "tensor")
_WITHIN_GROUP = ("expert", "tensor")
_RULES: dict[str | None, tuple[str, ...]] = {
    None: (),
    "embed": (),
    "groups": ("data_and_expert", "data"),  # Data-parallel groups, each with its own requests and pages.
    "vocab": _WITHIN_GROUP,
    "heads": _WITHIN_GROUP,
    "mlp": _WITHIN_GROUP,
    "experts": ("data_and_expert", "expert"),
    "expert_mlp": ("data", "tensor"),
}


class Sizes(NamedTuple):
    """`tp_size` is the number of devices, and the other two divide it."""

    tp_size: int = 1
    ep_size: int = 1
    dp_size: int = 1

    def checked(self) -> "Sizes":
        for name, size in zip(self._fields, self, strict=True):
            if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
                raise InvalidArgumentError(f"{name} is {size!r}, but must be an integer of at least 1.")
            if self.tp_size % size:
                even = ", ".join(str(n) for n in range(1, self.tp_size + 1) if self.tp_size % n == 0)
                raise InvalidArgumentError(
                    f"{name}={size} does not divide tp_size={self.tp_size}, which is the number of devices. "
                    f"Raise tp_size, or use one of {even}."
                )
        return self

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        both = math.gcd(self.dp_size, self.ep_size)
        return both, self.dp_size // both, self.ep_size // both, self.tp_size // math.lcm(self.dp_size, self.ep_size)

    def __str__(self) -> str:
        """As the keywords of `Engine`."""
        given = [f"{name}={size}" for name, size in zip(self._fields, self, strict=True) if size > 1]
        return ", ".join((given or ["tp_size=1"]) + ["enable_dp_attention=True"] * (self.dp_size > 1))


@dataclass(frozen=True)
class Layout:
    mesh: Mesh | AbstractMesh

    @classmethod
    def of(cls, sizes: Sizes, devices: Sequence[jax.Device] | None = None) -> "Layout":
        """Neighbouring devices share a group. Without devices, the layout serves to plan and to lower."""
        types = (AxisType.Auto,) * len(_MESH_AXES)
        if devices is None:
            return cls(AbstractMesh(sizes.mesh_shape, _MESH_AXES, types))
        return cls(Mesh(np.array(devices).reshape(sizes.mesh_shape), _MESH_AXES, types))

    @property
    def devices(self) -> list[jax.Device]:
        return list(self.mesh.devices.flat) if isinstance(self.mesh, Mesh) else []

    @property
    def local_devices(self) -> list[jax.Device]:
        return [device for device in self.devices if device.process_index == device.client.process_index()]

    @property
    def groups(self) -> int:
        return self.shares("groups")

    def shares(self, axis: str | None) -> int:
        """The number of parts that a logical axis is split into."""
        return math.prod(self.mesh.shape[name] for name in _RULES[axis])

    def mesh_axes(self, *axes: str | None) -> tuple[str, ...]:
        """The mesh axes that split any of these."""
        return tuple(name for axis in axes for name in _RULES[axis] if self.mesh.shape[name] > 1)

    def spec(self, *axes: str | None) -> PartitionSpec:
        return PartitionSpec(*(self.mesh_axes(axis) or None for axis in axes))

    def sharding(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(*axes))

    def values_each(self, shape: Sequence[int], axes: Axes) -> int:
        """How many of an array's values one device holds."""
        return math.prod(shape) // math.prod(map(self.shares, axes))

    def map[F: Callable[..., Any]](self, body: F, inputs: Sequence[Axes], outputs: Axes | list[Axes]) -> F:
        """`body`, run by each device on its share of the arguments. `outputs` is for all results, unless a list."""
        return jax.shard_map(
            body,
            mesh=self.mesh,
            in_specs=tuple(self.spec(*axes) for axes in inputs),
            out_specs=tuple(self.spec(*axes) for axes in outputs) if isinstance(outputs, list) else self.spec(*outputs),
            check_vma=False,  # Custom kernels do not say how their results vary over the mesh.
        )

    def each_group(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, run by each group on its own entry of arguments with a leading axis of groups."""

        def on_device(*arguments: Any) -> Any:
            return jax.vmap(function)(*arguments)

        return lambda *arguments: self.map(on_device, [("groups",)] * len(arguments), ("groups",))(*arguments)


def for_one_group(*arguments: Any) -> Any:
    """In a `Layout.map` body: the arguments without their leading axis, which holds only this device's group."""
    return jax.tree.map(lambda array: array[0], arguments)
