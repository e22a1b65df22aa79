"""How tokens reach the devices that hold their experts, and how the results come back. For a `Layout.map` body.

A group's devices all have its tokens, so only the axes between groups need an exchange. Along `data`, devices split
each expert's width, and all need a token. Along `data_and_expert` they hold different experts, and may do without it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxserve.kernels.paged import spread
from jaxserve.kernels.routing import NO_EXPERT
from jaxserve.sharding.mesh import BETWEEN_EXPERTS, Layout


class Tokens(NamedTuple):
    rows: Float[Array, "tokens hidden"]
    chosen: Int[Array, "tokens choices"]
    gains: Float[Array, "tokens choices"]
    """What the router multiplies each chosen expert's result by."""
    slots: Int[Array, " tokens"] | None
    """Of their adapters."""

    @property
    def integers(self) -> Int[Array, "tokens width"]:
        """All but the rows, so that one collective carries it."""
        slots = () if self.slots is None else (self.slots,)
        return jnp.column_stack((self.chosen, self.gains.view(jnp.int32), *slots))

    def like(self, rows: Array, integers: Array) -> "Tokens":
        chosen, gains, slots = jnp.split(integers, [self.chosen.shape[1], 2 * self.chosen.shape[1]], 1)
        return Tokens(rows, chosen, gains.view(jnp.float32), None if self.slots is None else slots[:, 0])


def through_experts(layout: Layout, tokens: Tokens, own: int, run: Callable[[Tokens], Array], ragged: bool) -> Array:
    """This device's part of the result for its group's tokens. It has `own` experts, which `run` numbers from 0."""
    everyone = tuple(axis for axis in layout.mesh_axes("groups") if not ragged or axis != BETWEEN_EXPERTS)
    if everyone:
        tokens = tokens.like(*jax.lax.all_gather((tokens.rows, tokens.integers), everyone, tiled=True))
    sets = layout.mesh_axes("experts")

    def here(tokens: Tokens) -> Array:
        return run(tokens._replace(chosen=tokens.chosen - jax.lax.axis_index(sets) * own) if sets else tokens)

    if ragged:
        # The sets are numbered along `data_and_expert` and then along `expert`, which lies within a group.
        within = layout.shares("experts") // layout.mesh.shape[BETWEEN_EXPERTS]
        mine = jax.lax.axis_index(sets) % within if sets else 0
        targets = jnp.arange(layout.mesh.shape[BETWEEN_EXPERTS]) * within + mine
        y = _there_and_back(tokens, (tokens.chosen // own == targets[:, None, None]).any(2), here)
    else:
        y = here(tokens)
    return jax.lax.psum_scatter(y, everyone, tiled=True) if everyone else y


def _there_and_back(tokens: Tokens, wanted: Bool[Array, "devices tokens"], run: Callable[[Tokens], Array]) -> Array:
    """A device has room for all tokens of every other, so none is dropped however lopsided the routing is."""
    devices, count = wanted.shape
    sizes, room = wanted.sum(1, dtype=jnp.int32), count * min(devices, tokens.chosen.shape[1])
    starts, blocks = jnp.cumsum(sizes) - sizes, jnp.arange(devices, dtype=jnp.int32) * count
    arriving, returns_to = jax.lax.all_to_all(jnp.stack((sizes, starts), 1), BETWEEN_EXPERTS, 0, 0, tiled=True).T
    sent = jnp.flatnonzero(wanted, size=room) % count

    def there(values: Array, fill: int) -> Array:
        empty = jnp.full((devices * count, values.shape[1]), fill, values.dtype)
        own_block = jnp.full(devices, jax.lax.axis_index(BETWEEN_EXPERTS) * count)
        return _ragged(values[sent], empty, starts, sizes, own_block, arriving)

    y = run(tokens.like(there(tokens.rows, 0), there(tokens.integers, NO_EXPERT)))
    back = _ragged(y, jnp.zeros((room, y.shape[1]), y.dtype), blocks, arriving, returns_to, sizes)
    return jnp.zeros((count, y.shape[1]), jnp.float32).at[sent].add(back).astype(y.dtype)


def _ragged(*arguments: Array) -> Array:
    def real(*arguments: Array) -> Array:
        return jax.lax.ragged_all_to_all(*arguments, axis_name=BETWEEN_EXPERTS)

    return jax.lax.platform_dependent(*arguments, cpu=padded_all_to_all, default=real)


def padded_all_to_all(
    values: Array, output: Array, starts: Array, sizes: Array, targets: Array, arriving: Array
) -> Array:
    """`jax.lax.ragged_all_to_all`, which a CPU lacks. It sends every device as many rows as any could need."""
    most = min(len(values), len(output))
    padded = values.take(starts[:, None] + jnp.arange(most), 0, mode="clip")
    padded, targets = jax.lax.all_to_all((padded, targets), BETWEEN_EXPERTS, 0, 0, tiled=True)
    source, index = spread(arriving, len(output))
    places = jnp.where(index < arriving[source], targets[source] + index, len(output))
    return output.at[places].set(padded[source, jnp.minimum(index, most - 1)], mode="drop")
