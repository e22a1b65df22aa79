"""A projection on each device's share of a weight."""

import jax
from jaxtyping import Array, Float

from jaxserve.kernels.matmul import dense
from jaxserve.sharding.mesh import Axes, Layout


def project(
    layout: Layout, x: Float[Array, "groups tokens *inputs"], weight: Array, outputs: Axes, inputs: Axes
) -> Float[Array, "groups tokens *outputs"]:
    """`dense`, with the weight's logical axes. Splitting an input axis costs one all-reduce; an output axis, nothing.

    Left to the partitioner, flattening a fused weight for the product would move its shards between devices.
    """

    def on_device(x: Array, weight: Array) -> Array:
        return jax.lax.psum(dense(x, weight), layout.mesh_axes(*inputs))

    return layout.map(on_device, (("groups", None, *inputs), (*outputs, *inputs)), ("groups", None, *outputs))(
        x, weight
    )
