"""From a step's outputs on the device to its requests."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxserve.engine.packing import PackedStep, Scored
from jaxserve.engine.request import Request, Scores
from jaxserve.engine.runner import ScoreOutput, StepOutput
from jaxserve.engine.scheduler import Row, Step
from jaxserve.engine.speculation import REJECTED


class QueuedStep(NamedTuple):
    steps: list[Step[Request]]
    packed: PackedStep
    output: StepOutput

    def read(self) -> list[tuple[Row[Request], int]]:
        """Waits for the step, and gives requests their logprobs, experts and hidden states.

        Returns each token with its row, which has several if it had drafts accepted.
        """
        packed, output = self.packed, self.output
        tokens = np.asarray(output.tokens).tolist()
        if output.experts is not None or output.states:
            experts, states = jax.tree.map(np.asarray, (output.experts, output.states))
            for group, (step, own) in enumerate(zip(self.steps, tokens, strict=True)):
                for request, start, span in _kept(step, own):
                    if request.routed is not None:
                        request.routed.add(start, experts[group, span])
                    for index, record in request.looking.states.items() if request.looking else ():
                        record.add(start, states[index][group, span])
        if output.embeddings is not None:
            for rows, embeddings in zip(packed.sampled, np.asarray(output.embeddings), strict=True):
                for row, embedding in zip(rows, embeddings, strict=False):
                    request = row.sequence
                    if request.embeds and row.start + row.size == request.prefill_end and np.isfinite(embedding).all():
                        request.embedding = embedding.copy()
        for scored, block in zip(packed.scored_prompts, output.prompt_scores, strict=True):
            for request, scores in _read_scores(scored, block):
                if not request.ended:
                    request.prompt_scores.append(scores)
        if output.output_scores is not None:
            for request, scores in _read_scores(packed.scored_outputs, output.output_scores):
                request.output_scores.append(scores)
        pairs = (
            pair for rows, own in zip(packed.sampled, tokens, strict=True) for pair in zip(rows, own, strict=False)
        )
        return [pair for pair in pairs if pair[1] != REJECTED]


def _kept(step: Step[Request], tokens: list[int]) -> Iterator[tuple[Request, int, slice]]:
    """Each live request's first position in the step, and its tokens there, without rejected drafts."""
    offset, sampled = 0, iter(tokens)
    for row in step.rows:
        request, start, size, _ = row
        kept = sum(token != REJECTED for token in itertools.islice(sampled, size if row.decodes else 1))
        start, count = (len(request.tokens) - 1, kept) if row.decodes else (start, size)
        if not request.ended:
            yield request, start, slice(offset, offset + count)
        offset += size


def _read_scores(scored: Scored, output: ScoreOutput) -> Iterator[tuple[Request, Scores]]:
    tokens, chosen = np.asarray(output.tokens).tolist(), np.asarray(output.chosen).tolist()
    top = [np.asarray(array) for array in output.top or ()]
    picked = np.dstack([np.empty((*output.chosen.shape, 0)), *output.picked])
    for group, requests in enumerate(scored):
        for row, request in enumerate(requests):
            if request is not None and (options := request.logprobs) and tokens[group][row] != REJECTED:
                columns = [array[group, row, : options.top].tolist() for array in top]
                best = [(logprob, token, None) for logprob, token in zip(*columns, strict=True)]
                named = list(zip(picked[group, row].tolist(), options.ids, itertools.repeat(None)))
                # An image placeholder outside the vocabulary has no logprob.
                logprob = None if math.isnan(chosen[group][row]) else chosen[group][row]
                yield request, Scores((logprob, tokens[group][row], None), best or None, named or None)
