"""From a step's outputs on the device to its requests."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxserve.engine.requests.collector import Collector, Scores
from jaxserve.engine.requests.sample import Sample
from jaxserve.engine.scheduling.pacing import Kind
from jaxserve.engine.scheduling.scheduler import Batch, Row
from jaxserve.engine.step.inputs import PackedStep, Scored
from jaxserve.engine.step.programs.drafting import REJECTED
from jaxserve.engine.step.runner import ScoreOutput, StepOutput


class QueuedStep(NamedTuple):
    batches: list[Batch[Sample]]
    packed: PackedStep
    output: StepOutput
    queued_at: float
    timed_as: Kind | None

    def rounds(self, tokens: list[tuple[Row[Sample], int]]) -> Counter[tuple[int, int]]:
        """From what `read` gave: its rows, by how many tokens the drafter guessed and how many were accepted."""
        depth = self.packed.input["depth"]
        given = Counter((id(row), row.size) for row, _ in tokens if depth and row.decodes)
        return Counter((min(size - 1, depth), count - 1) for (_, size), count in given.items())

    def read(self) -> list[tuple[Row[Sample], int]]:
        """Waits for the step, and gives requests their logprobs, experts and hidden states.

        Returns each token with its row, which has several if it had drafts accepted, or was in a loop.
        """
        packed, output = self.packed, self.output
        tokens = np.asarray(output.tokens).tolist()
        if output.experts is not None or output.states or output.records:
            experts, states, records = jax.tree.map(np.asarray, (output.experts, output.states, output.records))
            hooks = variant["hooks"] if (variant := packed.input["variant"]) else []
            for group, (batch, own) in enumerate(zip(self.batches, tokens, strict=True)):
                for collector, start, span in _kept(batch, own):
                    if collector.routed is not None:
                        collector.routed.add(start, experts[group, span])
                    for index, record in collector.captures.states.items() if collector.captures else ():
                        record.add(start, states[index][group, span])
                    number = -1 if collector.request.hooks is None else hooks.index(collector.request.hooks)
                    for key, record in collector.sites.by_record(number).items() if collector.sites else ():
                        record.add(start, records[key][group, span])
        if output.embeddings is not None:
            for rows, embeddings in zip(packed.sampled, np.asarray(output.embeddings), strict=True):
                for row, embedding in zip(rows, embeddings, strict=False):
                    sample, start, size, _ = row
                    is_wanted = sample.request.returns_embedding and start + size == sample.prefill_end
                    if is_wanted and np.isfinite(embedding).all():
                        sample.collector.embedding = embedding.copy()
        for scored, block in zip(packed.scored_prompts, output.prompt_scores, strict=True):
            for sample, logprobs in _read_scores(scored, block):
                if not sample.ended:
                    sample.collector.prompt_logprobs.append(logprobs)
        if output.output_scores is not None:
            for sample, logprobs in _read_scores(packed.scored_outputs, output.output_scores):
                sample.collector.output_logprobs.append(logprobs)
        pairs = (
            pair for rows, own in zip(packed.sampled, tokens, strict=True) for pair in zip(rows, own, strict=False)
        )
        return [pair for pair in pairs if pair[1] != REJECTED]


def _kept(batch: Batch[Sample], tokens: list[int]) -> Iterator[tuple[Collector, int, slice]]:
    """Each live request's first position in the step, and its tokens there, without rejected drafts."""
    offset, sampled = 0, iter(tokens)
    for row in batch.rows:
        sample, start, size, _ = row
        kept = sum(token != REJECTED for token in itertools.islice(sampled, size if row.decodes else 1))
        start, count = (len(sample.tokens) - 1, kept) if row.decodes else (start, size)
        if not sample.ended:
            yield sample.collector, start, slice(offset, offset + count)
        offset += size


def _read_scores(scored: Scored, output: ScoreOutput) -> Iterator[tuple[Sample, Scores]]:
    """Slices are copied, or one request would keep a whole step's arrays."""
    tokens, chosen = np.asarray(output.tokens).tolist(), np.asarray(output.chosen).tolist()
    top = [np.asarray(array) for array in output.top or ()]
    picked = np.dstack([np.empty((*output.chosen.shape, 0), np.float32), *output.picked])
    for group, samples in enumerate(scored):
        for row, (sample, token, logprob) in enumerate(zip(samples, tokens[group], chosen[group], strict=False)):
            if sample is not None and (options := sample.request.logprobs) and token != REJECTED:
                values, ids = (
                    [array[group, row, : options.top].copy() for array in top] if options.top else (None, None)
                )
                named = picked[group, row, : len(options.ids)].copy() if options.ids else None
                yield sample, (logprob, token, values, ids, named)
