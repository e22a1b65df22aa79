"""Structured output: llguidance says, token by token, what a request may write next."""

import copy
import functools
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxserve.api.sampling_params import Grammar
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.errors import InvalidArgumentError
from jaxserve.text.grammar_trial import first_lines, trials
from jaxserve.text.parsers import harmony
from jaxserve.text.parsers.reasoning import Reasoning

_SLOW_STEP_SECONDS, _SECONDS_FOR_EACH = 0.010, 0.00025
"""A step's masks may take the first, and the second for each of them, before its grammars are set apart."""
_SLOW_MASK_SECONDS = 0.002
_MOST_STEPS_APART = 64


class Constraint:
    """One sample's place in its grammar. While the model is `reasoning`, it may write anything but an end token."""

    def __init__(self, matcher: Any, vocabulary: Any, reasoning: Reasoning | None, lead: Any = None) -> None:
        """`lead` is the matcher of what must be written first. It is done as soon as it accepts."""
        self.matcher: Any = matcher if lead is None else lead
        self._next: Any = None if lead is None else matcher
        self._vocabulary = vocabulary
        self.reasoning = reasoning is not None and reasoning.state == "open"
        self._end, self._recent = reasoning.end.encode() if reasoning else b"", b""
        self.opener: int | None = None
        """The token with which the model may begin to reason, if it has written nothing yet."""
        if reasoning is not None and reasoning.state == "optional":
            ids = vocabulary.tokenize_str(reasoning.begin, parse_special=True)
            self.opener = ids[0] if len(ids) == 1 else None
        self._unconsumed: list[int] = []
        self.steps_apart, self._penalty = 0, 1
        """For so many steps, its masks are computed on another thread while its request sits out."""
        self.coming: Future[np.ndarray] | None = None

    def advance(self, token: int) -> None:
        opener, self.opener = self.opener, None
        if token == opener:
            self.reasoning = True
        elif not self.reasoning:
            self._unconsumed.append(token)
        else:
            self._recent = self._recent[-len(self._end) :] + self._vocabulary.decode_bytes([token]).lstrip(b"\xff")
            _, ended, rest = self._recent.partition(self._end)
            if ended:
                self.reasoning = False
                self._unconsumed += self._vocabulary.tokenize_bytes(rest.lstrip())

    def catch_up(self) -> None:
        while self._next is not None and self._unconsumed:
            self.matcher.consume_token(self._unconsumed.pop(0))
            if self.matcher.is_accepting():
                self.matcher, self._next = self._next, None
        if self._unconsumed:
            self.matcher.consume_tokens(self._unconsumed)
            self._unconsumed = []

    @property
    def is_apart(self) -> bool:
        return self.steps_apart > 0 or self.coming is not None

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice of them."""
        is_free = self.reasoning or self.opener is not None or self.is_apart
        return [] if is_free else self.matcher.compute_ff_tokens()

    def after_each(self, drafts: Iterable[int]) -> Iterator["Constraint"]:
        """Copies, as they would be after each draft, up to one that the grammar refuses or that ends it.

        The matcher's own rollback would spare the copies, but it fails on some grammars.
        """
        last = self
        for token in drafts:
            if not (last.reasoning or token == last.opener):
                last.catch_up()
                if token in self._vocabulary.eos_tokens or not last.matcher.validate_tokens([token]):
                    return
            last = copy.copy(last)
            last.matcher, last._next = (each and each.deep_copy() for each in (last.matcher, last._next))
            last._unconsumed = list(last._unconsumed)
            last.advance(token)
            yield last

    def timed_mask(self) -> np.ndarray:
        """Each slow one doubles the steps that it stays apart."""
        started = time.thread_time()
        self.catch_up()
        mask = np.frombuffer(self.matcher.compute_bitmask(), np.int32)
        self.steps_apart -= 1
        if time.thread_time() - started > _SLOW_MASK_SECONDS:
            self.steps_apart = self._penalty = min(2 * self._penalty, _MOST_STEPS_APART)
        return mask

    @property
    def problem(self) -> str | None:
        return f"The grammar failed: {first_lines(self.matcher.get_error())}" if self.matcher.is_error() else None


class Grammars:
    """Compiles on callers' threads. Nothing is imported or built until a request has a grammar."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, sorted(eos_ids)
        self._lock, self._compiled = threading.Lock(), dict[Grammar, Any]()
        self._apart = ThreadPoolExecutor(1, "jaxserve-masks")
        self.vocabulary: Any = None

    def start(self, grammar: Grammar, reasoning: Reasoning | None = None) -> Constraint:
        matcher, lead = self._matcher(grammar), None
        if reasoning is not None and harmony.has_channels(reasoning):
            if grammar.kind != "tools" and reasoning.state != "closed":  # A grammar of tools has its own headers.
                lead = self._matcher(harmony.lead_grammar(self.special_tokens(harmony.MARKS), reasoning))
            reasoning = None
        return Constraint(matcher, self.vocabulary, reasoning, lead)

    def special_tokens(self, marks: Iterable[str]) -> dict[str, int]:
        """Those of `marks` that a grammar has to name by their ids, since it gives no text their tokens."""
        with self._lock:
            self.vocabulary = self.vocabulary or self._load_vocabulary("A grammar for tools")
        added = self._added
        return {mark: added[mark] for mark in marks if mark in added and self.vocabulary.is_special_token(added[mark])}

    def masks(self, constraints: Mapping[tuple[int, int], Constraint], groups: int, rows: int) -> np.ndarray:
        """A bit for each token that each of a head's rows may draw. `constraints` are by group and row."""
        from llguidance.numpy import fill_next_token_bitmask_par

        masks = np.full((groups * rows, -(-self.vocabulary.vocab_size // 32)), -1, np.int32)
        by_row = {group * rows + row: constraint for (group, row), constraint in constraints.items()}
        bits, now = masks.view(np.uint32), {}
        for row, constraint in by_row.items():
            if constraint.coming is not None:
                masks[row], constraint.coming = constraint.coming.result()[: masks.shape[1]], None
            elif not constraint.reasoning:
                now[row] = constraint
            else:
                for token in self._eos_ids:
                    bits[row, token // 32] &= ~np.uint32(1 << token % 32)
        if now:
            started = time.perf_counter()
            for constraint in now.values():
                constraint.catch_up()
            fill_next_token_bitmask_par(self._threads, [(each.matcher, row) for row, each in now.items()], masks)
            if time.perf_counter() - started > _SLOW_STEP_SECONDS + len(now) * _SECONDS_FOR_EACH:
                for constraint in now.values():  # Timing each by itself then shows which are slow.
                    constraint.steps_apart = 1
        for row, constraint in by_row.items():
            if constraint.opener is not None:
                bits[row, constraint.opener // 32] |= np.uint32(1 << constraint.opener % 32)
        return masks.reshape(groups, rows, -1)[..., : -(-self._vocab_size // 32)]

    def start_mask(self, constraint: Constraint) -> Future[Any]:
        """Starts on the next mask of one that is apart. The future ends when its request can run again."""
        if constraint.reasoning:
            constraint.steps_apart = 0
            return self._apart.submit(bool)
        constraint.coming = self._apart.submit(constraint.timed_mask)
        return constraint.coming

    def close(self) -> None:
        self._apart.shutdown(wait=False, cancel_futures=True)

    @functools.cached_property
    def _added(self) -> dict[str, int]:
        return self._tokenizer.pretrained.get_added_vocab()

    @functools.cached_property
    def _threads(self) -> Any:
        import llguidance

        return llguidance.LLExecutor()

    def _load_vocabulary(self, feature: str) -> Any:
        import llguidance.hf

        if not self._eos_ids:
            raise InvalidArgumentError(f"{feature} needs an end token, and the checkpoint names none.")
        size = max(self._vocab_size, len(self._tokenizer.pretrained))
        try:
            return llguidance.hf.from_tokenizer(self._tokenizer.pretrained, size, self._eos_ids)
        except ValueError as error:
            raise InvalidArgumentError(f"{feature} cannot be used with this tokenizer: {error}") from None

    def _matcher(self, grammar: Grammar) -> Any:
        with self._lock:
            self.vocabulary = self.vocabulary or self._load_vocabulary(grammar.kind)
            matcher = self._compiled.pop(grammar, None)
        matcher = matcher or self._compile(grammar)
        with self._lock:
            self._compiled[grammar] = matcher
            if len(self._compiled) > 64:
                del self._compiled[next(iter(self._compiled))]
            return matcher.deep_copy()

    def _compile(self, grammar: Grammar) -> Any:
        import llguidance

        matcher = llguidance.LLMatcher(self.vocabulary, trials.source(*grammar), log_level=0)
        matcher.compute_bitmask()  # Shows a grammar that allows nothing.
        if matcher.is_error():
            raise InvalidArgumentError(f"{grammar.kind} does not compile: {first_lines(matcher.get_error())}")
        return matcher
