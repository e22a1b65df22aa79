"""From a step's outputs on the device to its requests."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxserve.engine.packing import PackedStep, Scored
from jaxserve.engine.request import Request, Scores
from jaxserve.engine.runner import ScoreOutput, StepOutput
from jaxserve.engine.scheduler import Row, Step


class QueuedStep(NamedTuple):
    steps: list[Step[Request]]
    packed: PackedStep
    output: StepOutput

    def read(self) -> list[tuple[Row[Request], int]]:
        """Waits for the step, and gives requests their logprobs and experts. Returns each row with its token."""
        packed, output = self.packed, self.output
        tokens = np.asarray(output.tokens).tolist()
        if output.experts is not None:
            for step, experts in zip(self.steps, np.asarray(output.experts), strict=True):
                _read_experts(step, experts)
        if output.embeddings is not None:
            for step, embeddings in zip(self.steps, np.asarray(output.embeddings), strict=True):
                for row, embedding in zip(step.rows, embeddings, strict=False):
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
        return [
            pair for step, own in zip(self.steps, tokens, strict=True) for pair in zip(step.rows, own, strict=False)
        ]


def _read_experts(step: Step[Request], experts: np.ndarray) -> None:
    offset = 0
    for request, start, size, _ in step.rows:
        if request.routed is not None:
            request.routed.add(start, experts[offset : offset + size])
        offset += size


def _read_scores(scored: Scored, output: ScoreOutput) -> Iterator[tuple[Request, Scores]]:
    tokens, chosen = np.asarray(output.tokens).tolist(), np.asarray(output.chosen).tolist()
    top = [np.asarray(array) for array in output.top or ()]
    picked = np.dstack([np.empty((*output.chosen.shape, 0)), *output.picked])
    for group, requests in enumerate(scored):
        for row, request in enumerate(requests):
            if request is not None and (options := request.logprobs):
                columns = [array[group, row, : options.top].tolist() for array in top]
                best = [(logprob, token, None) for logprob, token in zip(*columns, strict=True)]
                named = list(zip(picked[group, row].tolist(), options.ids, itertools.repeat(None)))
                # An image placeholder outside the vocabulary has no logprob.
                logprob = None if math.isnan(chosen[group][row]) else chosen[group][row]
                yield request, Scores((logprob, tokens[group][row], None), best or None, named or None)
