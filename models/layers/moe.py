"""The mixture-of-experts block of every family."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.experts import SILU, Adapters, Biases, Gate
from jaxserve.kernels.matmul import dense
from jaxserve.kernels.ops import Need
from jaxserve.kernels.routing import Routing
from jaxserve.models.config import Settings
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import FeedForwardOutput
from jaxserve.models.layers.edits import LowRank
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.mlp import GatedMLP
from jaxserve.models.layers.params import NonTrainable, declare, value_of
from jaxserve.sharding.experts import ExpertWeights, Shared, mix_experts


@dataclass(frozen=True)
class MoEConfig:
    hidden_size: int
    width: int
    routing: Routing
    biased: bool
    shared: int
    """The shared MLP's width, counted in experts."""
    fuse_shared: bool
    """Store the shared MLP as that many more experts, which every token takes. It saves three launches a layer.

    Under `ep_size` it is an MLP of its own instead, which shares the experts' all-reduce.
    """
    gate: Gate = SILU
    linear_biases: bool = False
    """The router and both of an expert's matrices have a bias."""
    factors: bool = False
    """Each expert has a trained factor for its result."""
    gates_shared: bool = False
    """The shared MLP's result is multiplied by the sigmoid of a projection of the token."""

    @classmethod
    def from_config(
        cls,
        config: Settings,
        routing: Routing,
        *,
        biased: bool = False,
        shared: int = 0,
        width_key: str = "moe_intermediate_size",
    ) -> "MoEConfig":
        config.expect(hidden_act="silu", mlp_bias=False)
        if routing.top_k > (reachable := routing.experts // routing.groups * routing.top_groups):
            raise config.refuse("num_experts_per_tok", f"at most the {reachable} experts that a token can reach")
        fuse = config.arrangement.fuse_shared
        width = config.integer(width_key)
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
        self.routing, self.gate, biased = routing, config.gate, config.linear_biases
        self.needs = (Need.of("route"), Need.of("experts"))
        self.activations_per_token = (routing.top_k + config.shared) * (2 * config.hidden_size + config.width)
        self.router = Linear(hidden, {"_experts": routing.experts}, dtype, bias=biased, quantizable=False)
        self.bias = (
            declare((routing.experts,), jnp.float32, (None,), std=0.01, kind=NonTrainable) if config.biased else None
        )
        self.factors = declare((routing.experts,), dtype, (None,), mean=1.0, std=0.1) if config.factors else None
        self.gate_up = StackedLinear(
            routing, hidden, {"_half": 2, **width}, dtype, bias=biased, parts=("_half", (1, 1))
        )
        self.down = StackedLinear(routing, width, hidden, dtype, bias=biased)
        apart = config.shared and not config.fuse_shared
        self.shared = GatedMLP(config.hidden_size, config.shared * config.width, dtype) if apart else None
        self.shared_gate = Linear(hidden, {"_one": 1}, dtype, quantizable=False) if config.gates_shared else None

    @property
    def experts_per_token(self) -> int:
        return self.routing.top_k

    @property
    def sites(self) -> dict[str, tuple[int, ...]]:
        return {"router": (self.routing.experts,)}

    def values_per_token(self, *, shares: int, groups: int) -> int:
        """A device's experts take the tokens of all groups."""
        return self.activations_per_token * groups

    def __call__(
        self, x: Float[Array, "batch tokens hidden"], ctx: Context, router_input: Array | None = None
    ) -> FeedForwardOutput:
        routed = x if router_input is None else router_input
        logits = self.router.with_adapters(dense(routed, self.router.weight[...], jnp.float32), routed, ctx)
        logits = ctx.at("router", logits if self.router.bias is None else logits + self.router.bias[...])
        holders = self.gate_up.holders
        weights = ExpertWeights(
            value_of(self.bias),
            value_of(self.factors),
            tuple(holder.matrix for holder in holders),
            tuple(value_of(holder.order) for holder in holders),
            self.down.matrix,
            None if self.down.bias is None else Biases(value_of(self.gate_up.bias), self.down.bias[...]),
            Adapters(_factors(ctx.low_rank(self.gate_up.role)), _factors(ctx.low_rank(self.down.role)), ctx.lora_slots),
        )
        gain = None if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(x, ctx).astype(jnp.float32))
        shared = None if self.shared is None else self.shared.down.unsummed(self.shared.activations(x, ctx), ctx)
        rules = (ctx.layout, ctx.ops, self.routing, self.gate)
        result, chosen = mix_experts(*rules, weights, x, logits, ctx.present, Shared(shared, gain), ctx.routed_experts)
        return FeedForwardOutput(result, {"routed_experts": chosen})


def _factors(low_rank: LowRank | None) -> tuple[Array | None, Array | None]:
    return (None, None) if low_rank is None else (low_rank.a, low_rank.b)


def sparse_layers(config: Settings, layers: int) -> list[bool]:
    """Which have experts: as `mlp_layer_types` says, or else all after `first_k_dense_replace`."""
    dense = config.integer("first_k_dense_replace", 1, minimum=0)
    default = ["dense" if index < dense else "sparse" for index in range(layers)]
    return [kind == "sparse" for kind in config.by_layer("mlp_layer_types", ("dense", "sparse"), default)]


def expert_names(
    *,
    router: str,
    bias: str | None = None,
    shared: str | None = None,
    block: str = "mlp",
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> dict[str, str | tuple[str, ...]]:
    """The block's entries for a family's table, from the names that vary. `#` is an expert's number."""
    ours, theirs = "layers.*.mlp", f"model.layers.*.{block}"
    names: dict[str, str | tuple[str, ...]] = {f"{ours}.router": f"{theirs}.{router}"}
    if bias:
        names[f"{ours}.bias"] = f"{theirs}.{bias}"
    for module, prefix in (("experts", "experts.#"), ("shared", shared)):
        if prefix:
            gate, up, down = (f"{theirs}.{prefix}.{part}" for part in parts)
            names |= {f"{ours}.{module}.gate_up": (gate, up), f"{ours}.{module}.down": down}
    return names
