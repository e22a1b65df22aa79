"""A projection on each device's share of a weight."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from jaxserve.kernels.quantized import Weight
from jaxserve.sharding.mesh import Axes, Layout


def project(
    layout: Layout,
    x: Float[Array, "groups tokens *inputs"],
    weight: Weight,
    multiply: Callable[..., Array],
    outputs: Axes,
    inputs: Axes,
    *,
    add_up: bool = True,
) -> Float[Array, "groups tokens *outputs"]:
    """`multiply`, with the weight's logical axes. A split input axis costs one all-reduce, and an output axis none.

    Left to the partitioner, flattening a fused weight for the product would move its shards between devices.
    Without `add_up`, `multiply` must give a first axis of parts of the sum, and the result has those of all devices.
    """

    def on_device(x: Array, weight: Weight) -> Array:
        y = multiply(x, weight)
        return jax.lax.psum(y, layout.mesh_axes(*inputs)) if add_up else y

    result = (*(() if add_up else inputs[:1]), "groups", None, *outputs)
    return layout.map(on_device, (("groups", None, *inputs), (*outputs, *inputs)), result)(x, weight)
