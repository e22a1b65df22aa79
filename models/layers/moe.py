"""The mixture-of-experts block of every family."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.kernels.matmul import dense
from jaxserve.kernels.ops import Need
from jaxserve.kernels.routing import Routing
from jaxserve.models.config import Settings
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.mlp import GatedMLP
from jaxserve.models.layers.params import Buffer, declare
from jaxserve.sharding.experts import ExpertWeights, mix_experts


@dataclass(frozen=True)
class MoEConfig:
    hidden_size: int
    width: int
    routing: Routing
    biased: bool
    shared: int
    """The shared MLP's width, counted in experts."""
    fuse_shared: bool
    """Store the shared MLP as that many more experts, which every token takes. It saves three launches a layer."""

    @classmethod
    def from_config(cls, config: Settings, routing: Routing, *, biased: bool, shared: int) -> "MoEConfig":
        config.expect(hidden_act="silu", mlp_bias=False)
        if routing.top_k > (reachable := routing.experts // routing.groups * routing.top_groups):
            raise config.refuse("num_experts_per_tok", f"at most the {reachable} experts that a token can reach")
        fuse = config.arrangement.fuse_shared
        width = config.integer("moe_intermediate_size")
        return cls(config.integer("hidden_size"), width, replace(routing, always=shared * fuse), biased, shared, fuse)


class StackedLinear(Linear):
    """One matrix for each expert. The last `shared` of them are the slices of one wider checkpoint matrix."""

    op = "experts"

    def __init__(
        self, routing: Routing, inputs: dict[str, int], outputs: dict[str, int], dtype: DTypeLike, **options: Any
    ) -> None:
        super().__init__(inputs, {"experts": routing.experts + routing.always, **outputs}, dtype, **options)
        self.shared = routing.always

    def reorder(self) -> None:
        """Each expert has its own order. `down` needs none: the loader puts the rows of `gate_up` in its order."""
        if self.parts is not None:
            self.order = self._declare_order(self.output_shape[:1], self.output_axes[:1])


class MoE(nnx.Module):
    def __init__(self, config: MoEConfig, dtype: DTypeLike) -> None:
        routing, hidden, width = config.routing, {"embed": config.hidden_size}, {"expert_mlp": config.width}
        self.routing = routing
        self.needs = (Need.of("route"), Need.of("experts"))
        self.values_per_token = (routing.top_k + config.shared) * (2 * config.hidden_size + config.width)
        self.router = Linear(hidden, {"_experts": routing.experts}, dtype, quantizable=False)
        self.bias = declare((routing.experts,), jnp.float32, (None,), std=0.01, kind=Buffer) if config.biased else None
        self.gate_up = StackedLinear(routing, hidden, {"_half": 2, **width}, dtype, parts=("_half", (1, 1)))
        self.down = StackedLinear(routing, width, hidden, dtype)
        apart = config.shared and not config.fuse_shared
        self.shared = GatedMLP(config.hidden_size, config.shared * config.width, dtype) if apart else None

    def __call__(
        self, x: Float[Array, "batch tokens hidden"], ctx: Context
    ) -> tuple[Array, Int[Array, "batch tokens top_k"]]:
        """Returns the result, and the experts that each token chose."""
        logits = dense(x, self.router.weight[...], jnp.float32)
        bias = None if self.bias is None else self.bias[...]
        holders = self.gate_up.holders
        orders = tuple(None if holder.order is None else holder.order[...] for holder in holders)
        weights = ExpertWeights(bias, tuple(holder.matrix for holder in holders), orders, self.down.matrix)
        shared = None if self.shared is None else self.shared.down.unsummed(self.shared.activations(x, ctx), ctx)
        return mix_experts(ctx.layout, ctx.ops, self.routing, weights, x, logits, ctx.present, shared)


def expert_names(*, router: str, bias: str, shared: str) -> dict[str, str | tuple[str, ...]]:
    """The block's entries for a family's table, from the three names under `mlp` that vary.

    `#` is an expert's number.
    """
    ours, theirs = "layers.*.mlp", "model.layers.*.mlp"
    names: dict[str, str | tuple[str, ...]] = {
        f"{ours}.router": f"{theirs}.{router}",
        f"{ours}.bias": f"{theirs}.{bias}",
    }
    for module, prefix in (("experts", "experts.#"), ("shared", shared)):
        names[f"{ours}.{module}.gate_up"] = (f"{theirs}.{prefix}.gate_proj", f"{theirs}.{prefix}.up_proj")
        names[f"{ours}.{module}.down"] = f"{theirs}.{prefix}.down_proj"
    return names
