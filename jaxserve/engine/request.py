"""One sample of one prompt: what was asked, what has come so far, and the result dict."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxserve.engine.grammars import Constraint
from jaxserve.engine.reasoning import Reasoning
from jaxserve.engine.sampling_params import SamplingParams
from jaxserve.engine.scheduler import Sequence
from jaxserve.engine.text import TextStream

type Entry = tuple[float | None, int, None]
"""A logprob and its token id. The third place is SGLang's, for the token's text."""


class LogprobOptions(NamedTuple):
    start: int
    """The first prompt token to score. The prompt's length means none."""
    top: int
    ids: list[int]


class Scores(NamedTuple):
    """The logprobs at one position."""

    token: Entry
    top: list[Entry] | None
    ids: list[Entry] | None


class RoutedExperts:
    """The experts that each position chose, `[positions, layers, top_k]`, collected step by step."""

    def __init__(self, layers: int, top_k: int) -> None:
        self.length = 0
        self._runs = [np.empty((0, layers, top_k), np.int32)]

    def add(self, start: int, experts: np.ndarray) -> None:
        """Positions that are recomputed after a preemption keep their first record."""
        self._runs.append(experts[self.length - start :].copy())
        self.length += len(self._runs[-1])

    def first(self, length: int) -> np.ndarray:
        return np.concatenate(self._runs[:])[:length]


class Progress(NamedTuple):
    """A snapshot that the worker publishes, and that a caller's thread turns into a result."""

    length: int
    text: str | None
    """None if it is yet to be decoded."""
    finish_reason: dict[str, Any] | None
    time: float
    rounds: tuple[int, int]
    """Those that had drafts, and the tokens that they gave."""


@dataclass(eq=False, kw_only=True)
class Request(Sequence):
    rid: str
    """What `abort` takes. The samples of one prompt share it."""
    result_id: str
    params: SamplingParams
    settings: np.ndarray
    """From `sampling.pack_settings`."""
    prompt_length: int
    stop_ids: frozenset[int]
    text: TextStream | None
    streams: bool
    logprobs: LogprobOptions | None
    routed: RoutedExperts | None
    embeds: bool = False
    embedding: np.ndarray | None = None
    later_salt: bytes = b""
    """For after `restart_at`."""
    prompt_scores: list[Scores] = field(default_factory=list)
    output_scores: list[Scores] = field(default_factory=list)
    constraint: Constraint | None = None
    reasoning: Reasoning | None = None
    """For a chat result, which gives the reasoning apart."""
    speculates: bool = False
    rounds: int = 0
    round_tokens: int = 0
    cancelled: bool = False
    """Its abort is on the way to the worker, so its `rid` may be used again."""
    arrived: float = field(default_factory=time.perf_counter)
    publish: Callable[[Progress], None] = field(init=False, repr=False)
    """Set by the call that the request belongs to."""

    def __post_init__(self) -> None:
        self.rope_length, self.may_draft = self.prompt_length, self.constraint is None
        self._score_from: int | None = None
        self._follows_text = self.text is not None and (self.streams or bool(self.params.stop))
        if self.logprobs and self.logprobs.start < self.prompt_length:
            # Token i is scored from position i - 1, so that position cannot come from the cache.
            self._score_from = max(self.logprobs.start - 1, 0)
            if self.logprobs.start == 0:
                self.prompt_scores.append(Scores((None, self.tokens[0], None), None, None))

    def restart(self) -> None:
        super().restart()
        self.salt, self.rope_length = self.later_salt, len(self.tokens)

    def reusable(self) -> int:
        limits = (len(self.tokens) - 1, self._score_from, None if self.routed is None else self.routed.length)
        return min(limit for limit in limits if limit is not None)

    def positions_to_score(self, end: int) -> range:
        """Takes the prompt positions before `end` whose next token is yet to be scored."""
        if self._score_from is None:
            return range(0)
        positions = range(self._score_from, min(end, self.prompt_length - 1))
        self._score_from = max(self._score_from, end) if end < self.prompt_length - 1 else None
        return positions

    def append(self, token: int) -> dict[str, Any] | None:
        """Adds a sampled token. Returns the finish reason if it is the last."""
        self.tokens.append(token)
        is_stop = token in self.stop_ids
        if self.constraint is not None and not is_stop:
            self.constraint.advance(token)
        if self._follows_text and self.text is not None and (self.params.no_stop_trim or not is_stop):
            self.text.push([token])
            early = len(self.tokens) - self.prompt_length <= self.params.min_new_tokens
            if self.params.stop and (stop := self.text.find_stop(ignore=early)):
                return {"type": "stop", "matched": stop}
        return {"type": "stop", "matched": token} if is_stop else self.length_reason()

    def length_reason(self) -> dict[str, Any] | None:
        if len(self.tokens) < self.max_length:
            return None
        return {"type": "length", "length": len(self.tokens) - self.prompt_length}

    def report(self, finish_reason: dict[str, Any] | None = None) -> None:
        text = None
        if self._follows_text and self.text is not None:
            text = self.text.final() if finish_reason else self.text.visible()
        self.publish(
            Progress(len(self.tokens), text, finish_reason, time.perf_counter(), (self.rounds, self.round_tokens))
        )

    def result(self, progress: Progress) -> dict[str, Any]:
        """Runs on the caller's thread. The lists that it reads only ever grow."""
        ids, text = self.tokens[self.prompt_length : progress.length], progress.text
        if text is None and self.text is not None:
            self.text.push(ids[:-1] if ids and ids[-1] in self.stop_ids and not self.params.no_stop_trim else ids)
            text = self.text.final()
        meta: dict[str, Any] = {
            "id": self.result_id,
            "finish_reason": progress.finish_reason,
            "prompt_tokens": self.prompt_length,
            "completion_tokens": len(ids),
            "cached_tokens": self.cached_tokens or 0,
            "weight_version": "default",
            "e2e_latency": progress.time - self.arrived,
        }
        if self.embeds:
            meta["truncated_tokens"] = 0
            if progress.finish_reason and progress.finish_reason["type"] == "length":
                meta["finish_reason"] = {"type": "stop", "matched": None}
            return {"embedding": None if self.embedding is None else self.embedding.tolist(), "meta_info": meta}
        if self.speculates:
            rounds, tokens = progress.rounds
            meta |= {"spec_verify_ct": rounds, "spec_accept_length": tokens / max(rounds, 1)}
        if self.logprobs:
            for side, scores in (("input", self.prompt_scores[:]), ("output", self.output_scores[: len(ids)])):
                meta[f"{side}_token_logprobs"] = [score.token for score in scores]
                if self.logprobs.top:
                    meta[f"{side}_top_logprobs"] = [score.top for score in scores]
                if self.logprobs.ids:
                    meta[f"{side}_token_ids_logprobs"] = [score.ids for score in scores]
        if self.routed is not None:
            meta["routed_experts"] = self.routed.first(max(progress.length - 1, self.prompt_length))
        parts = {} if self.reasoning is None else self.reasoning.split(text or "", ids, bool(progress.finish_reason))
        return {"text": text or "", **parts, "output_ids": ids, "meta_info": meta}
