"""A ragged batch over recurrent states, as every recurrent kernel sees it.

A pool of states is `[states, ...]`. A state cannot be cut back to an earlier token, so drafts must not reach it before
they are accepted. They stay in its *tail*, which holds the inputs around the state's last token, and the next row
*replays* those that were accepted before it goes on to its own tokens.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

SPARE_STATE = 0
"""Never given to a request. Padding rows, and stops that a row does not use, write here."""
MOST_SAVES = 3
"""Snapshots of one row in one step."""
EMPTY = -1
"""As a source: the state before a sequence's first token."""


class StateBatch(NamedTuple):
    """Rows lie end to end from token 0, as in a `PagedBatch`."""

    counts: Int[Array, " rows"]
    sources: Int[Array, " rows"]
    """The state that each row starts from."""
    replays: Int[Array, " rows"]
    """The tokens that it takes from that state's tail."""
    stops: Int[Array, "rows stops"]
    targets: Int[Array, "rows stops"]
    """The state after so many of the row's own tokens is written to the target. The first stop is for the request's
    own state, and any others are snapshots. No row writes to a state that another row reads."""

    def in_order(self) -> tuple[Array, ...]:
        """Each row's stops and targets, by their times in its `Timeline`. One more takes it on through its drafts."""
        stops = self.replays[:, None] + jnp.column_stack((self.stops, self.counts))
        return jax.lax.sort((stops, jnp.pad(self.targets, ((0, 0), (0, 1)), constant_values=SPARE_STATE)), num_keys=1)


class Timeline(NamedTuple):
    """Each row's inputs in order: those that its state ends with, those that it replays, and its own.

    A row's time is 0 at the first token that is not yet in its state, and negative before that.
    """

    table: Float[Array, "rows*tail+tokens *entry"]
    tails: Int[Array, " rows"]
    """Where in the table time 0 is, if the row replays it."""
    own: Int[Array, " rows"]
    """Where time 0 would be, if all of the row's tokens lay before its own."""
    replays: Int[Array, " rows"]
    ends: Int[Array, " rows"]

    @classmethod
    def of(cls, x: Float[Array, "tokens *entry"], tails: Array, batch: StateBatch, history: int) -> "Timeline":
        """`tails` is the pool, whose entries begin with the last `history` tokens of their state."""
        rows, length = len(batch.counts), tails.shape[1]
        table = jnp.concatenate((starting(tails, batch.sources).reshape(rows * length, *x.shape[1:]), x))
        own = rows * length + jnp.cumsum(batch.counts) - batch.counts - batch.replays
        return cls(table, jnp.arange(rows) * length + history, own, batch.replays, batch.replays + batch.counts)

    def at(self, row: Array, times: Array) -> Array:
        """Zeros past the row's end, where the table holds another request's values."""
        index = times + jnp.where(times < self.replays[row], self.tails[row], self.own[row])
        return self.table.at[jnp.where(times < self.ends[row], index, len(self.table))].get(mode="fill", fill_value=0)

    def written(self, tails: Array, batch: StateBatch, history: int) -> Array:
        """The pool, with the tail of every stop."""
        times = (batch.replays[:, None] + batch.stops - history)[..., None] + jnp.arange(tails.shape[1])
        return tails.at[batch.targets].set(self.at(jnp.arange(len(times))[:, None, None], times))


def starting(pool: Array, sources: Array) -> Array:
    """A slot still holds its last owner's state, which may be NaN, so an empty one is not read at all."""
    return pool.at[sources].get(mode="fill", fill_value=0, wrap_negative_indices=False)
