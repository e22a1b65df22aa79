"""Routing and experts on each device's own experts, and its share of their width."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxserve.kernels.experts import Adapters, Biases, Gate, Sections
from jaxserve.kernels.matmul import added_up
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.quantized import Weight
from jaxserve.kernels.routing import Routing
from jaxserve.sharding.exchange import Tokens, through_experts
from jaxserve.sharding.mesh import Axes, Layout


class ExpertWeights(NamedTuple):
    bias: Array | None
    """Added to each expert's score, for the choice alone."""
    factors: Array | None
    """What multiplies each expert's result."""
    gate_up: tuple[Weight, ...]
    orders: tuple[Array | None, ...]
    """These two are the fields of `Sections`."""
    down: Weight
    biases: Biases | None
    adapters: Adapters


class Shared(NamedTuple):
    result: Float[Array, "parts batch tokens hidden"] | None
    """Of a shared MLP that is not among the experts, before its all-reduce, which it then has in common with them."""
    gain: Float[Array, "batch tokens 1"] | None
    """What multiplies the shared MLP's result, wherever that is computed."""


def mix_experts(
    layout: Layout | None,
    ops: Ops,
    routing: Routing,
    gate: Gate,
    weights: ExpertWeights,
    x: Float[Array, "batch tokens hidden"],
    logits: Array,
    present: Array,
    shared: Shared,
    forced: Array | None = None,
) -> tuple[Array, Array]:
    """The weighted sum of each token's experts, and the routed ones that it chose. No kernel takes `forced`."""

    def on_device(x: Array, logits: Array, present: Array, *arrays: Any) -> tuple[Array, Array]:
        shared, gain, bias, factors, matrices, orders, down, up_bias, down_bias, *adapted, slots = arrays
        gate_up = matrices[0] if len(matrices) == 1 and orders[0] is None else Sections(matrices, orders)
        replay = {} if forced is None else {"forced": forced.reshape(present.size, -1)}
        chosen, gains = ops["route"](logits.reshape(present.size, -1), bias, present.ravel(), routing, **replay)
        gains = gains if factors is None else gains * factors[chosen]
        if gain is not None:
            gains = gains.at[:, routing.top_k :].multiply(gain.reshape(-1, 1))
            shared = None if shared is None else (shared * gain).astype(shared.dtype)
        rows = x.reshape(present.size, -1)
        own = None if shared is None else added_up(shared).reshape(rows.shape)
        # The devices that split an expert's width each add their share of its last bias.
        shares = 1 if layout is None else layout.shares("expert_mlp")
        biases = None if up_bias is None else Biases(up_bias, down_bias.astype(jnp.float32) / shares)

        def experts(tokens: Tokens) -> Array:
            adapters = Adapters(tuple(adapted[:2]), tuple(adapted[2:]), tokens.slots) if is_adapted else None
            sets = 1 if layout is None else layout.shares("experts")
            arguments = (tokens.rows, gate_up, down, tokens.chosen, tokens.gains, sets)
            return ops["sequence_experts" if layout is None else "experts"](
                *arguments, gate=gate, biases=biases, adapters=adapters
            )

        tokens = Tokens(rows, chosen, gains, None if slots is None else slots.ravel())
        y = experts(tokens) if layout is None else through_experts(layout, tokens, len(down), experts, ops.ragged)
        y = y if own is None else y + own
        y = y if layout is None else jax.lax.psum(y, layout.mesh_axes("mlp"))
        return y.reshape(x.shape), chosen[:, : routing.top_k].reshape(*present.shape, -1)

    tokens, stack = ("groups",), ("experts", None, "expert_mlp")
    inputs: tuple[Axes, ...] = (tokens, tokens, tokens, ("mlp", "groups"), tokens)
    inputs += ((), (), stack, ("experts",), stack, stack, ("experts",))
    inputs += (("experts",), stack, ("experts", None, None, "expert_mlp"), ("experts",), tokens)
    up, down, slots = weights.adapters
    is_adapted = up[0] is not None or down[0] is not None
    adapters = (*up, *down, slots if is_adapted else None)
    run = on_device if layout is None else layout.map(on_device, inputs, tokens)
    return run(x, logits, present, *shared, *weights[:-2], *weights.biases or (None, None), *adapters)
