"""Queues a scheduled step on the device without waiting for it, and reads its results later."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.engine import sampling, trunk
from jaxserve.engine.limits import Limits
from jaxserve.engine.programs import PAGE_UPDATE_BLOCK, Programs
from jaxserve.engine.request import Request, Scores
from jaxserve.engine.scheduler import Row, Step
from jaxserve.kernels.ops import Ops
from jaxserve.models.layers.decoder import Decoder
from jaxserve.sharding.mesh import Layout


class QueuedScores(NamedTuple):
    """Logprobs for a block of rows, still on the device."""

    requests: list[Request | None]
    tokens: Any
    chosen: jax.Array
    top: tuple[jax.Array, jax.Array] | None
    picked: list[jax.Array]

    def read(self) -> Iterator[tuple[Request, Scores]]:
        tokens, chosen = _fetch(self.tokens).tolist(), _fetch(self.chosen).tolist()
        top = [_fetch(array) for array in self.top or ()]
        picked = np.hstack([_fetch(array) for array in self.picked] or [np.empty((len(tokens), 0))])
        for index, request in enumerate(self.requests):
            if request is not None and (options := request.logprobs):
                best = [array[index, : options.top].tolist() for array in top]
                yield (
                    request,
                    Scores(
                        (chosen[index], tokens[index], None),
                        list(zip(*best, itertools.repeat(None))) if options.top else None,
                        list(zip(picked[index].tolist(), options.ids, itertools.repeat(None))) if options.ids else None,
                    ),
                )


class QueuedStep(NamedTuple):
    step: Step[Request]
    tokens: jax.Array
    prompt_scores: list[QueuedScores]
    output_scores: list[QueuedScores]
    experts: jax.Array | None

    def read_tokens(self) -> list[int]:
        """Waits for the step. One token for each row, or `sampling.NOT_FINITE`."""
        return _fetch(self.tokens)[: len(self.step.rows)].tolist()

    def read_experts(self) -> None:
        offset = 0
        for request, start, size, _ in self.step.rows if self.experts is not None else ():
            if request.routed is not None:
                request.routed.add(start, _fetch(self.experts)[offset : offset + size])
            offset += size


class Runner:
    """Every upload is a new host array: on a CPU the device may alias it."""

    def __init__(self, model: Decoder, ops: Ops, layout: Layout, limits: Limits) -> None:
        self.programs = Programs(model, ops, layout, limits)
        self.state = _zeros(self.programs.state)
        self._last_tokens = _zeros(self.programs.last_tokens)
        self._tables: sampling.Tables[jax.Array] | None = None
        self._weights = jax.tree.leaves(model)  # Flattened once: walking the modules would cost more than a step.
        self._limits = limits
        self._token_buckets, self._row_buckets = limits.token_buckets, limits.row_buckets
        self._vocab_size = model.config.vocab_size

    def dispatch(self, step: Step[Request]) -> QueuedStep:
        output = self._run_trunk(step, _bucket(self._token_buckets, sum(row.size for row in step.rows)))
        rows = _bucket(self._row_buckets, len(step.rows))
        # Samples of one call mostly share their parameters, so look at each set once.
        params = {id(row.sequence.params): row.sequence.params for row in step.rows}.values()

        raw = final = self.programs["logits", rows](output.last_hidden, self._weights)
        if any(p.adjusts for p in params):
            final = self._adjust(step.rows, final, output.controls)
        if any(p.filters for p in params):
            final = self.programs["truncate", rows](final, output.controls)
        draw = self.programs["draw_greedy" if all(p.greedy for p in params) else "draw", rows]
        self._last_tokens, tokens = draw(self._last_tokens, final, output.controls)
        tokens.copy_to_host_async()

        experts = jax.copy_to_host_async(output.experts) if any(row.sequence.routed for row in step.rows) else None
        if not any(row.sequence.logprobs for row in step.rows):
            return QueuedStep(step, tokens, [], [], experts)
        scored = [row.sequence if row.yields_token and row.sequence.logprobs else None for row in step.rows]
        output_scores = [self._score(scored, raw, final, output.controls, tokens)] if any(scored) else []
        return QueuedStep(step, tokens, self._score_prompts(step.rows, output.hidden), output_scores, experts)

    def warm_up(self) -> None:
        """Compiles every program, and runs each trunk on padding: a GPU loads its kernels at the first launch."""
        self.programs.compile_all()
        for tokens in self._token_buckets:
            jax.block_until_ready(self._run_trunk(Step([], []), tokens))

    def close(self) -> None:
        """Frees the pools now, even if a stored exception still refers to them."""
        for array in jax.tree.leaves((self.state, self._last_tokens, self._tables)):
            if not array.is_deleted():
                array.delete()
        self._weights = []

    def _run_trunk(self, step: Step[Request], tokens: int) -> trunk.TrunkOutput:
        buffer = np.zeros(sum(trunk.buffer_sizes(self._limits, tokens)), np.int32)
        views = trunk.split_buffer(buffer, self._limits, tokens)
        heads: list[int] = []
        offset = 0
        for request, start, size, _ in step.rows:
            if start < request.prefill_end:
                views.ids[offset : offset + size] = request.tokens[start : start + size]
            heads += (
                request.slot,
                size,
                start if start < request.prefill_end else trunk.FROM_SLOT,
                request.prompt_length,
            )
            offset += size
        if step.rows:
            views.rows[: len(step.rows), :4] = np.reshape(heads, (-1, 4))
            views.rows[: len(step.rows), 4:] = [row.sequence.settings for row in step.rows]
        if len(step.page_updates) > len(views.page_updates):
            self._assign_pages(step.page_updates)
        elif step.page_updates:
            views.page_updates[: len(step.page_updates)] = step.page_updates
        self.state, output = self.programs["trunk", tokens](self.state, self._last_tokens, buffer[None], self._weights)
        return output

    def _assign_pages(self, updates: list[tuple[int, int, int, int]]) -> None:
        """For the pages of a long cached prefix, which do not fit in the step's own buffer."""
        for block in itertools.batched(updates, PAGE_UPDATE_BLOCK):
            table = self.programs["assign_pages", PAGE_UPDATE_BLOCK](
                self.state.page_table, _upload(block, PAGE_UPDATE_BLOCK)
            )
            self.state = self.state._replace(page_table=table)

    def _adjust(self, rows: list[Row[Request]], logits: jax.Array, controls: jax.Array) -> jax.Array:
        if self._tables is None:  # From the host, since making them on the device would be a compilation.
            self._tables = jax.tree.map(
                lambda t: jax.device_put(np.zeros(t.shape, t.dtype), t.sharding), self.programs.tables
            )
        for request, _, _, fresh in rows:
            if fresh and request.params.adjusts:
                row = sampling.table_row(
                    request.params, request.tokens, request.prompt_length, request.stop_ids, self._vocab_size
                )
                slot = np.array([request.slot], np.int32)
                self._tables = self.programs["set_table_row", 1](
                    self._tables, slot, jax.tree.map(lambda a: a[None], row)
                )
        self._tables, logits = self.programs["adjust", logits.shape[1]](
            self._tables, logits, controls, self._last_tokens
        )
        return logits

    def _score_prompts(self, rows: list[Row[Request]], hidden: jax.Array) -> list[QueuedScores]:
        """In blocks of rows, so that a long prompt never has a tokens x vocabulary array."""
        wanted, offset = [], 0
        for request, start, size, _ in rows:
            wanted += [
                (request, offset + p - start, request.tokens[p + 1]) for p in request.positions_to_score(start + size)
            ]
            offset += size
        most = self._row_buckets[-1]
        raw_mode = np.zeros((1, most, sampling.CONTROLS_WIDTH), np.int32)
        queued: list[QueuedScores] = []
        for block in itertools.batched(wanted, most):
            if len(queued) > 1:  # Blocks that are queued hold their logits, so keep at most two.
                queued[-2].chosen.block_until_ready()
            requests, indices, targets = zip(*block, strict=True)
            size = _bucket(self._row_buckets, len(block))
            taken = self.programs["take_rows", hidden.shape[1]](hidden, _upload(indices, most))
            logits = self.programs["logits", size](taken, self._weights)
            queued.append(self._score(list(requests), logits, logits, raw_mode, _upload(targets, size)))
        return queued

    def _score(
        self, requests: list[Request | None], raw: jax.Array, final: jax.Array, controls: Any, tokens: Any
    ) -> QueuedScores:
        rows = raw.shape[1]
        options = {index: r.logprobs for index, r in enumerate(requests) if r is not None and r.logprobs}
        logprobs, chosen = self.programs["normalize", rows](raw, final, controls, tokens)
        top = self.programs["top_logprobs", rows](logprobs) if any(o.top for o in options.values()) else None
        picked = []
        for start in range(0, max(len(o.ids) for o in options.values()), sampling.PICK_WIDTH):
            ids = np.zeros((1, rows, sampling.PICK_WIDTH), np.int32)
            for index, option in options.items():
                part = option.ids[start : start + sampling.PICK_WIDTH]
                ids[0, index, : len(part)] = part
            picked.append(self.programs["pick_logprobs", rows](logprobs, ids))
        jax.copy_to_host_async((chosen, top, picked))
        return QueuedScores(requests, tokens, chosen, top, picked)


def _bucket(buckets: list[int], size: int) -> int:
    return buckets[bisect.bisect_left(buckets, size)]


def _zeros(types: Any) -> Any:
    return jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype, device=t.sharding), types)


def _upload(values: Any, size: int) -> np.ndarray:
    """`values` as one group's integers, padded with zeros to `size`."""
    array = np.zeros((1, size, *np.shape(values)[1:]), np.int32)
    array[0, : len(values)] = values
    return array


def _fetch(array: Any) -> np.ndarray:
    """The one group's share of a result."""
    return np.asarray(array)[0]
