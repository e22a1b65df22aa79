"""The gated delta net on each device's own group and heads. Nothing here communicates."""

from jaxtyping import Array, Float

from jaxserve.kernels.delta import DeltaWeights
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.states import StateBatch
from jaxserve.sharding.mesh import Layout, for_one_group


def advance_states(
    layout: Layout,
    ops: Ops,
    inputs: tuple[Float[Array, "groups tokens heads mixed"], Float[Array, "groups tokens heads rates"]],
    weights: DeltaWeights,
    matrices: Float[Array, "groups*states heads group key value"],
    tails: Float[Array, "groups*states tokens heads channels"],
    batch: StateBatch,
) -> tuple[Array, Array, Array]:
    """Returns the result and both pools."""

    def on_device(inputs: tuple, weights: DeltaWeights, matrices: Array, tails: Array, batch: StateBatch) -> tuple:
        inputs, batch = for_one_group(inputs, batch)
        result, matrices, tails = ops["delta_net"](*inputs, weights, matrices, tails, batch)
        return result[None], matrices, tails

    second, third = ("groups", "heads"), ("groups", None, "heads")
    run = layout.map(on_device, (third, ("heads",), second, third, ("groups",)), [third, second, third])
    return run(inputs, weights, matrices, tails, batch)
