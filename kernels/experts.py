"""Running each token through its experts, in plain XLA. No token is dropped, and no unchosen expert is read.

The (token, expert) pairs are sorted by expert, and each expert's run is padded to whole *tiles* of rows. A tile then
needs one expert's weights, and a grouped matmul is a list of ordinary ones.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxserve.kernels.matmul import dense
from jaxserve.kernels.paged import spread
from jaxserve.kernels.quantized import Quantized, Weight, as_floats
from jaxserve.kernels.routing import NO_EXPERT


@dataclass(frozen=True)
class Gate:
    """An expert's activation: `(up + shift) * gate * sigmoid(slope * gate + cubic * gate**3)`. The default is SiLU."""

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float | None = None
    """First, `gate` is cut off above this, and `up` on both sides."""

    def __call__(self, gate: Array, up: Array, sigmoid: Callable[[Array], Array] = jax.nn.sigmoid) -> Array:
        if self.limit is not None:
            gate, up = jnp.minimum(gate, self.limit), jnp.maximum(jnp.minimum(up, self.limit), -self.limit)
        logit = gate * (self.slope + self.cubic * gate * gate if self.cubic else self.slope)
        return gate * sigmoid(logit) * (up + self.shift if self.shift else up)


SILU = Gate()
TANH_GELU = Gate(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class Biases(NamedTuple):
    gate_up: Float[Array, "experts 2 width"]
    down: Float[Array, "experts hidden"]


class Adapters(NamedTuple):
    """Each matrix has `[experts, slots, rank, inputs]` and `[experts, *outputs, slots, rank]`, or two Nones."""

    gate_up: tuple[Any, ...]
    down: tuple[Any, ...]
    slots: Int[Array, " tokens"] | None
    """Each token's adapter, or -1. None is the only one, for every token."""


class Groups(NamedTuple):
    rows: Int[Array, " tiles*tile_rows"]
    """The token in each sorted row; -1 in a tile's padding, and anything in an unused tile."""
    tile_experts: Int[Array, " tiles"]
    """Used tiles come first, and the rest have `NO_EXPERT`."""
    places: Int[Array, "tokens choices"]
    """The sorted row of each pair; -1 for an expert that is not here."""


class Sections(NamedTuple):
    """A `gate_up` that is more than one grouped matmul: its halves differ, or its columns are out of order."""

    weights: tuple[Weight, ...]
    """Both halves in one, or `[experts, 1, width, hidden]` for each."""
    orders: tuple[Int[Array, "experts hidden"] | None, ...]
    """For each weight, the input that each of an expert's columns takes."""


def count_tiles(pairs: int, experts: int, tile_rows: int) -> int:
    """The most tiles that any routing can need."""
    return min(pairs, (pairs + experts * (tile_rows - 1)) // tile_rows)


def sort_pairs(chosen: Int[Array, "tokens choices"], experts: int, tile_rows: int) -> Groups:
    flat = chosen.ravel()
    here = (flat >= 0) & (flat < experts)
    keys = jnp.where(here, flat, experts)
    sizes = jnp.bincount(keys, length=experts + 1)[:experts]
    tiles = -(-sizes // tile_rows)
    padding_before = (jnp.cumsum(tiles) - tiles) * tile_rows - (jnp.cumsum(sizes) - sizes)
    places = jnp.where(here, jnp.argsort(jnp.argsort(keys)) + padding_before[keys], -1).astype(jnp.int32)

    owner, index = spread(tiles, count_tiles(len(flat), experts, tile_rows))
    tokens = jnp.arange(len(flat), dtype=jnp.int32) // chosen.shape[1]
    rows = (
        jnp.full(len(owner) * tile_rows, -1, jnp.int32).at[places].set(tokens, mode="drop", wrap_negative_indices=False)
    )
    return Groups(rows, jnp.where(index < tiles[owner], owner, NO_EXPERT), places.reshape(chosen.shape))


def one_tile_each(chosen: Int[Array, "1 choices"], experts: int, tile_rows: int) -> Groups:
    """One token's experts all differ, so they need no sorting. Only for kernels that skip a tile wherever it is,
    if its expert is not one of theirs.
    """
    firsts = np.arange(chosen.size, dtype=np.int32) * tile_rows
    rows = jnp.asarray(np.where(np.arange(chosen.size * tile_rows) % tile_rows, -1, 0), jnp.int32)
    return Groups(rows, chosen[0], jnp.where((chosen >= 0) & (chosen < experts), firsts, -1))


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "experts *gated outputs inputs"] | Quantized,
    groups: Groups,
    *,
    gather: bool,
    gate: Gate = SILU,
    bias: Float[Array, "experts 2 outputs"] | None = None,
) -> Float[Array, "tiles*tile_rows outputs"]:
    """Each tile times its expert's weights. With `gather`, `x` is in the tokens' order, and not yet in the sorted one.

    Weights `[experts, 2, outputs, inputs]` are a gate and its values, which get their `bias` and go through `gate`.
    What a version leaves in padding rows and unused tiles is its own affair.
    """

    def multiply(tile: Array, expert: Array) -> Array:
        y = dense(tile[None], as_floats(weights[expert], x.dtype), jnp.float32)[0]
        y = y if bias is None else y + bias[expert]
        return (gate(y[:, 0], y[:, 1]) if weights.ndim == 4 else y).astype(x.dtype)

    def skip(tile: Array, _: Array) -> Array:
        return jnp.zeros((len(tile), weights.shape[-2]), x.dtype)

    tiles = (x[groups.rows] if gather else x).reshape(len(groups.tile_experts), -1, x.shape[1])
    # Rematerialised, or a gradient would keep a copy of an expert's weights for every tile.
    one_tile = jax.checkpoint(lambda tile, expert: jax.lax.cond(expert >= 0, multiply, skip, tile, expert))
    return jax.lax.map(lambda pair: one_tile(*pair), (tiles, groups.tile_experts)).reshape(-1, weights.shape[-2])


def experts(
    x: Float[Array, "tokens hidden"],
    gate_up: Float[Array, "experts 2 width hidden"] | Quantized | Sections,
    down: Float[Array, "experts hidden width"] | Quantized,
    chosen: Int[Array, "tokens choices"],
    weights: Float[Array, "tokens choices"],
    sets: int = 1,
    *,
    gate: Gate = SILU,
    biases: Biases | None = None,
    adapters: Adapters | None = None,
) -> Float[Array, "tokens hidden"]:
    """The weighted sum of each token's experts. An id outside these experts adds nothing. Differentiable.

    `sets` says that these are one of so many sets of experts. It only guides the choice of tiles.
    """
    # Tiles no taller than the average run keep the padding below the real work.
    tile_rows = min(1 << max(chosen.size // sets // len(down), 1).bit_length() - 1, 256)
    groups = sort_pairs(chosen, len(down), tile_rows)
    return run_experts(x, gate_up, down, groups, weights, grouped_matmul, gate=gate, biases=biases, adapters=adapters)


def run_experts(
    x: Array,
    gate_up: Weight | Sections,
    down: Weight,
    groups: Groups,
    weights: Array,
    matmul: Callable[..., Array],
    *,
    gate: Gate = SILU,
    biases: Biases | None = None,
    adapters: Adapters | None = None,
) -> Array:
    added = adapters and _adapted(x, adapters.gate_up, adapters.slots, groups, matmul, gather=True)
    neurons = _activations(x, gate_up, groups, matmul, gate, biases and biases.gate_up, added)
    y, tile_rows = matmul(neurons, down, groups, gather=False), len(groups.rows) // len(groups.tile_experts)
    if (
        adapters
        and (added := _adapted(neurons, adapters.down, adapters.slots, groups, matmul, gather=False)) is not None
    ):
        y += added
    # A sum of slices is one fused pass, where a reduction over the choices would store them first.
    total = jnp.zeros(x.shape, jnp.float32)
    for places, weight in zip(groups.places.T, weights.T, strict=True):
        rows = jnp.maximum(places, 0)
        own = y[rows]
        if biases is not None:
            own += biases.down[groups.tile_experts[rows // tile_rows]].astype(jnp.float32)
        total += jnp.where(places[:, None] >= 0, own, 0) * weight[:, None]
    return total.astype(x.dtype)


def _adapted(
    x: Array, factors: Any, slots: Array | None, groups: Groups, matmul: Callable[..., Array], *, gather: bool
) -> Float[Array, "tiles*tile_rows *outputs"] | None:
    """What each row's adapter adds to its expert's product."""
    a, b = factors
    if a is None:
        return None
    experts, count, rank, inputs = a.shape
    h = matmul(x, a.reshape(experts, -1, inputs), groups, gather=gather)
    if slots is not None:
        h = jnp.where(slots.take(groups.rows, mode="clip")[:, None] == jnp.arange(count).repeat(rank), h, 0)
    return matmul(h, b.reshape(experts, -1, count * rank), groups, gather=False).reshape(-1, *b.shape[1:-2])


def _activations(
    x: Array,
    gate_up: Weight | Sections,
    groups: Groups,
    matmul: Callable[..., Array],
    gate: Gate,
    bias: Array | None,
    added: Array | None,
) -> Array:
    """`added` goes to both halves before the activation, which the product can then not include."""

    def multiply(weight: Weight, order: Array | None) -> Array:
        if plain := weight.shape[1] == 1 or added is not None:
            weight = jax.tree.map(lambda array: array.reshape(len(array), -1, array.shape[-1]), weight)
        run = matmul if plain else functools.partial(matmul, gate=gate, bias=bias)
        if order is None:
            return run(x, weight, groups, gather=True)
        tiles = x[groups.rows].reshape(len(groups.tile_experts), -1, x.shape[1])
        ordered = jnp.take_along_axis(tiles, order[groups.tile_experts][:, None], 2, mode="clip")
        return run(ordered.reshape(-1, x.shape[1]), weight, groups, gather=False)

    results = list(map(multiply, *gate_up)) if isinstance(gate_up, Sections) else [multiply(gate_up, None)]
    if len(results) == 1 and added is None:
        return results[0]
    halves = jnp.stack(results, 1).reshape(len(groups.rows), 2, -1).astype(jnp.float32)
    halves = halves if added is None else halves + added
    if bias is not None:
        halves += bias[groups.tile_experts].repeat(len(groups.rows) // len(groups.tile_experts), 0)
    return gate(halves[:, 0], halves[:, 1]).astype(x.dtype)
