"""Routing and experts on each device's share of every expert's width."""

import jax
from jaxtyping import Array

from jaxserve.kernels.ops import Ops
from jaxserve.kernels.routing import Routing
from jaxserve.sharding.mesh import Layout


def mix_experts(
    layout: Layout | None,
    ops: Ops,
    routing: Routing,
    x: Array,
    logits: Array,
    present: Array,
    bias: Array | None,
    gate_up: Array,
    down: Array,
) -> tuple[Array, Array]:
    """For `x` `[batch, tokens, hidden]`: the weighted sum of each token's experts, and the routed ones that
    it chose.
    """

    def on_device(
        x: Array, logits: Array, present: Array, bias: Array | None, gate_up: Array, down: Array
    ) -> tuple[Array, Array]:
        chosen, weights = ops["route"](logits.reshape(present.size, -1), bias, present.ravel(), routing)
        y = ops["experts"](x.reshape(present.size, -1), gate_up, down, chosen, weights).reshape(x.shape)
        if layout is not None:
            y = jax.lax.psum(y, layout.mesh_axes("mlp"))
        return y, chosen[:, : routing.top_k].reshape(*present.shape, -1)

    tokens = ("groups",)
    inputs = (tokens, tokens, tokens, (), ("experts", None, "mlp"), ("experts", None, "mlp"))
    run = on_device if layout is None else layout.map(on_device, inputs, tokens)
    return run(x, logits, present, bias, gate_up, down)
