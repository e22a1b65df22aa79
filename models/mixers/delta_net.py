"""The gated delta net: a mixer that keeps a state of fixed size in place of every token's keys and values."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.delta import DeltaWeights, dense_delta
from jaxserve.kernels.ops import Need
from jaxserve.models.config import Settings
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import MixerOutput, StateSpec, StateView
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.norm import RMSNorm
from jaxserve.models.layers.params import declare
from jaxserve.sharding.delta import advance_states

_MOST_TAPS = 64


@dataclass(frozen=True)
class DeltaNetConfig:
    hidden_size: int
    heads: int
    """Of the queries and keys."""
    group: int
    """Value heads for each of those."""
    key_dim: int
    value_dim: int
    taps: int
    norm_eps: float
    joins_gate: bool
    """One projection gives the gate too, since the checkpoint has them in one tensor."""

    @classmethod
    def from_config(cls, config: Settings, *, joins_gate: bool) -> "DeltaNetConfig":
        heads, values = config.integer("linear_num_key_heads", 16), config.integer("linear_num_value_heads", 32)
        if values % heads:
            raise config.refuse("linear_num_value_heads", f"a multiple of linear_num_key_heads ({heads})")
        if not 2 <= (taps := config.integer("linear_conv_kernel_dim", 4)) <= _MOST_TAPS:
            raise config.refuse("linear_conv_kernel_dim", f"from 2 to {_MOST_TAPS}")
        config.choice("output_gate_type", ("swish", "silu"), "silu")
        config.expect(hidden_act="silu")
        dims = config.integer("linear_key_head_dim", 128), config.integer("linear_value_head_dim", 128)
        eps = config.number("rms_norm_eps", 1e-6)
        return cls(config.integer("hidden_size"), heads, values // heads, *dims, taps, eps, joins_gate)

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of one key head's query, key and values."""
        return self.key_dim, self.key_dim, self.group * self.value_dim


def _apart(product: Array) -> Array:
    """XLA would join one row's product with the norm that reads it, and leave most of a GPU idle."""
    return jax.lax.optimization_barrier(product)


class DeltaNet(nnx.Module):
    def __init__(self, config: DeltaNetConfig, dtype: DTypeLike) -> None:
        self.config, self.heads = config, config.heads
        hidden, heads, mixed = {"embed": config.hidden_size}, {"heads": config.heads}, sum(config.widths)
        values = {**heads, "_values": config.widths[2]}
        widths = config.widths + config.widths[2:] * config.joins_gate
        self.inputs = Linear(hidden, {**heads, "_part": sum(widths)}, dtype, parts=("_part", widths))
        self.gate = None if config.joins_gate else Linear(hidden, values, dtype)
        both = {**heads, "_part": 2 * config.group}
        self.rates = Linear(hidden, both, dtype, parts=("_part", (config.group,) * 2), quantizable=False)
        # As the checkpoint has it: all queries' channels, then the keys', then the values'.
        self.taps = declare((config.heads * mixed, 1, config.taps), dtype, (None,) * 3, std=config.taps**-0.5)
        self.log_rates, self.rate_biases = (
            declare((config.heads * config.group,), jnp.float32, ("heads",), mean=-1.0, std=0.5) for _ in range(2)
        )
        self.norm = RMSNorm(config.value_dim, config.norm_eps, dtype)
        self.result = Linear(values, hidden, dtype)
        self.cache_spec = (
            StateSpec((config.heads, config.group, config.key_dim, config.value_dim), ("heads",), wide=True),
            StateSpec((config.heads, mixed + 2 * config.group), ("heads",), history=config.taps - 1),
        )
        self.needs = (Need.of("delta_net", key_dim=config.key_dim),)

    @property
    def sites(self) -> dict[str, tuple[int, ...]]:
        return {"heads": (self.heads * self.config.group, self.config.value_dim)}

    def values_per_token(self, *, shares: int, groups: int) -> int:
        """Some are in float32."""
        return 6 * self.heads * sum(self.config.widths) // shares

    def __call__(
        self, x: Float[Array, "batch tokens hidden"], ctx: Context, cache: tuple[StateView, StateView] | None = None
    ) -> MixerOutput:
        inputs, gate = jnp.split(self.inputs(x, ctx), [sum(self.config.widths)], axis=3)
        gate = gate if self.gate is None else _apart(self.gate(x, ctx))
        both = inputs, self.rates(x, ctx)
        if cache is None:
            joined = jnp.concatenate(both, axis=3)
            mixed, updated = dense_delta(joined, ctx.present, self._weights(), self.config.key_dim), None
        else:
            assert ctx.layout is not None, "A cache needs a layout."
            (matrices, batch), (tails, _) = cache
            mixed, matrices, tails = advance_states(ctx.layout, ctx.ops, both, self._weights(), matrices, tails, batch)
            updated = (matrices, tails)
        gated = self.norm(mixed).reshape(gate.shape) * jax.nn.silu(gate.astype(jnp.float32))
        heads = ctx.at("heads", gated.astype(x.dtype).reshape(*x.shape[:2], *self.sites["heads"]))
        result, parts = self.result.with_parts(heads.reshape(gate.shape), ctx)
        return MixerOutput(result, updated, {}, parts)

    def _weights(self) -> DeltaWeights:
        heads, keys = self.heads, self.heads * self.config.key_dim
        parts = jnp.split(self.taps[...], [keys, 2 * keys])
        taps = jnp.concatenate([part.reshape(heads, -1, self.config.taps) for part in parts], axis=1)
        return DeltaWeights(taps, self.log_rates[...].reshape(heads, -1), self.rate_biases[...].reshape(heads, -1))
