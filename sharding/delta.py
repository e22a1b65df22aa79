"""The gated delta net on each device's own group and heads. Nothing here communicates."""

from jaxtyping import Array, Float

from jaxserve.kernels.delta import DeltaWeights
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.states import StateBatch
from jaxserve.sharding.mesh import Layout, for_one_group


def advance_states(
    layout: Layout,
    ops: Ops,
    x: Float[Array, "groups tokens heads channels"],
    weights: DeltaWeights,
    matrices: Float[Array, "groups*states heads group key value"],
    tails: Float[Array, "groups*states tokens heads channels"],
    batch: StateBatch,
) -> tuple[Array, Array, Array]:
    """Returns the result and both pools."""

    def on_device(x: Array, weights: DeltaWeights, matrices: Array, tails: Array, batch: StateBatch) -> tuple:
        x, batch = for_one_group(x, batch)
        result, matrices, tails = ops["delta_net"](x, weights, matrices, tails, batch)
        return result[None], matrices, tails

    second, third = ("groups", "heads"), ("groups", None, "heads")
    run = layout.map(on_device, (third, ("heads",), second, third, ("groups",)), [third, second, third])
    return run(x, weights, matrices, tails, batch)
