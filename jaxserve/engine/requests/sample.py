"""A request while it runs. Once it is submitted, only the worker's thread touches it."""

import functools

from jaxserve.api.results import FinishReason
from jaxserve.engine.requests.collector import Collector, Progress
from jaxserve.engine.scheduling.scheduler import Sequence
from jaxserve.images.prompts import rope_offsets


class Sample(Sequence):
    """The scheduler's sequence for a request, tied to where its output goes."""

    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.request = request = collector.request
        length, recomputes_at = len(request.prompt), request.rope.recomputes_at
        super().__init__(
            tokens=list(request.prompt),
            images=request.images,
            max_length=request.max_length,
            priority=request.priority,
            caller=request.caller,
            adapter=request.adapter,
            restart_at=recomputes_at if length <= (recomputes_at or 0) else None,
        )
        self.rope_offsets = rope_offsets(request.images) if request.images and request.rope.position_axes else None
        self.has_run = False
        self._forced_end, self._forced = 0, list[int]()
        self.token_at: float | None = None
        """When its latest token was read."""
        self._choose_rope()
        # Token i is scored from position i - 1, so that position cannot come from the cache.
        scores_prompt = request.logprobs is not None and request.logprobs.start < length
        self._score_from = max(request.logprobs.start - 1, 0) if request.logprobs and scores_prompt else None

    @functools.cached_property
    def is_plain(self) -> bool:
        """It takes the model as it is, and needs nothing from a step but tokens and their own logprobs."""
        request, collector, scores = self.request, self.collector, self.request.logprobs
        edits = request.adapter or request.steering or request.hooks or request.input_embeds is not None
        reads = collector.captures or collector.sites or collector.routed or request.returns_embedding
        return not (edits or reads or collector.constraint or (scores and (scores.top or scores.ids)))

    def drafts(self, depth: int) -> int:
        """What its grammar forces needs no drafter, so it comes whatever the depth."""
        constraint, repeats = self.collector.constraint, self.collector.repeats
        if self.request.input_embeds is not None or (constraint is not None and constraint.is_apart):
            return 0
        return max(depth if repeats is None or repeats.found else 0, self._forced_end - self.dispatched - 1)

    def note_forced(self, tokens: list[int]) -> None:
        """Its grammar leaves no choice of these, as its next tokens."""
        self._forced_end, self._forced = len(self.tokens) + len(tokens), tokens

    @property
    def forced(self) -> list[int]:
        """Those of them that are still to come."""
        return self._forced[len(self._forced) - self._forced_end + len(self.tokens) :]

    def restart(self) -> None:
        super().restart()
        self._choose_rope()

    def reusable(self) -> int:
        limits = (super().reusable(), self._score_from, self.collector.recorded)
        return min(limit for limit in limits if limit is not None)

    def positions_to_score(self, end: int) -> range:
        """Takes the prompt positions before `end` whose next token is yet to be scored."""
        if self._score_from is None:
            return range(0)
        last = len(self.request.prompt) - 1
        positions = range(self._score_from, min(end, last))
        self._score_from = max(self._score_from, end) if end < last else None
        return positions

    def append(self, token: int) -> FinishReason | None:
        """Adds a sampled token. Returns the finish reason if it is the last."""
        self.tokens.append(token)
        return self.collector.append(token) or self.length_reason()

    def length_reason(self) -> FinishReason | None:
        if len(self.tokens) < self.max_length:
            return None
        return {"type": "length", "length": len(self.collector.ids)}

    def progress(self, finish_reason: FinishReason | None = None) -> Progress:
        self.collector.cached_tokens = self.cached_tokens or 0
        return self.collector.progress(finish_reason)

    def _choose_rope(self) -> None:
        """Some ropes depend on the length that a sequence is computed from. Its cached pages then do too, so the
        rope's regime goes into the salt.
        """
        self.rope_length = len(self.tokens)
        self.salt = self.request.salt + b"%d" % self.request.rope.regime(self.rope_length)
