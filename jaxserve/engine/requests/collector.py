"""A request's output as it comes. The worker adds to it, and a `Reader` makes results of it."""

import time
from typing import NamedTuple

import numpy as np

from jaxserve.api.results import FinishReason, aborted, stopped
from jaxserve.engine.requests.answers import Answer
from jaxserve.engine.requests.captures import CapturedSites, CapturedStates, PerToken
from jaxserve.engine.requests.repeats import Repeats
from jaxserve.engine.requests.request import Request

type Scores = tuple[float, int, np.ndarray | None, np.ndarray | None, np.ndarray | None]
"""One position's logprob and token; the top logprobs and their tokens; and the logprobs of the ids asked for.

The reader makes lists of these, on the caller's thread. NaN is a token that has no logprob, such as an image's.
"""


class Progress(NamedTuple):
    """How far the output had come at one moment. The collector's lists only grow, so this stays true."""

    tokens: int = 0
    pieces: int = 0
    scored: int = 0
    """Prompt tokens that have their logprobs."""
    finish_reason: FinishReason | None = None
    time: float = 0
    rounds: int = 0
    round_tokens: int = 0
    versions: int = 0


class Collector:
    """Once it is submitted, only the worker's thread changes it, until that reports a finish reason."""

    def __init__(
        self,
        request: Request,
        answer: Answer,
        *,
        captures: CapturedStates | None,
        sites: CapturedSites | None,
        routed: PerToken | None,
        speculates: bool,
        copies_drafts: bool,
    ) -> None:
        self.request, self.captures, self.routed, self.speculates = request, captures, routed, speculates
        self.sites, self.repeats = sites, Repeats(request.prompt) if copies_drafts else None
        text, self.constraint, self.parser = answer
        is_live = request.streams or bool(request.params.stop or request.params.stop_regex)
        self._live_text = text if is_live else None
        self.late_text = None if is_live else text
        """Text that nobody needs before the end is decoded then, on the caller's thread."""
        self.ids: list[int] = []
        self.pieces: list[str] = []
        self.prompt_logprobs, self.output_logprobs = list[Scores](), list[Scores]()
        self.embedding: np.ndarray | None = None
        self.versions: list[tuple[int, str]] = []
        """Of the weights that have served it, each with the length that the output had when it came."""
        self.classifier: np.ndarray | None = None
        """The classifier's matrix among the latest weights, if the model has one."""
        self.cached_tokens = 0
        self.rounds = self.round_tokens = 0
        """The steps in which it had drafts, and the tokens that those gave."""
        if request.logprobs and request.logprobs.start == 0:
            self.prompt_logprobs.append((np.nan, request.prompt[0], None, None, None))

    @property
    def recorded(self) -> int | None:
        """The first position whose hidden states or experts it still needs. None if it needs none."""
        records = [self.routed, *(self.captures.states.values() if self.captures else ())]
        records += self.sites.by_record(0).values() if self.sites else ()
        return min((record.end for record in records if record), default=None)

    def computed(self, tokens: int) -> int:
        """The positions that the model has run when the output has so many tokens: all but the last one sampled."""
        return len(self.request.prompt) + max(tokens - 1, 0)

    def append(self, token: int) -> FinishReason | None:
        """Adds a sampled token. Returns the finish reason if it completes a stop."""
        self.ids.append(token)
        if self.repeats is not None:
            self.repeats.add(token)
        params, is_stop = self.request.params, token in self.request.stop_ids
        if self.constraint is not None and not is_stop:
            self.constraint.advance(token)
        if (text := self._live_text) is not None and (params.no_stop_trim or not is_stop):
            text.push([token])
            early = len(self.ids) <= params.min_new_tokens
            if params.stop and (stop := text.find_stop(ignore=early)):
                return stopped(stop)
            try:
                if params.stop_regex and (stop := text.find_pattern(ignore=early)):
                    return stopped(stop)
            except TimeoutError as error:
                return aborted("stop_regex", str(error))
            self.pieces.append(text.take(last=False))
        return stopped(token) if is_stop else None

    def progress(self, finish_reason: FinishReason | None = None) -> Progress:
        if finish_reason and self._live_text is not None:
            self.pieces.append(self._live_text.take(last=True))
        counts = len(self.ids), len(self.pieces), len(self.prompt_logprobs)
        return Progress(*counts, finish_reason, time.perf_counter(), self.rounds, self.round_tokens, len(self.versions))
