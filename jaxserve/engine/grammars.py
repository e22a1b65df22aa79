"""Structured output: llguidance says, token by token, what a request may write next."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxserve.checkpoint.tokenizer import Tokenizer
from jaxserve.engine.reasoning import END
from jaxserve.engine.sampling_params import Grammar
from jaxserve.errors import InvalidArgumentError

# Where a model may put any amount of white space, it often puts in more until its tokens run out.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """One sample's place in its grammar. While the model is still `reasoning`, it may write anything."""

    def __init__(self, matcher: Any, grammars: "Grammars", reasoning: bool) -> None:
        self.matcher, self.reasoning, self._grammars = matcher, reasoning, grammars
        self._recent = b""

    def advance(self, token: int) -> None:
        if not self.reasoning:
            self.matcher.consume_token(token)
            return
        self._recent = self._recent[-len(END) :] + self._grammars.vocabulary.decode_bytes([token]).lstrip(b"\xff")
        _, ended, rest = self._recent.partition(END.encode())
        if ended:
            self.reasoning = False
            self.matcher.consume_tokens(self._grammars.vocabulary.tokenize_bytes(rest.lstrip()))

    @property
    def problem(self) -> str | None:
        return f"The grammar failed: {_first_lines(self.matcher)}" if self.matcher.is_error() else None


class Grammars:
    """Compiles on callers' threads. Nothing is imported or built until a request has a grammar."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, sorted(eos_ids)
        self._lock, self._compiled = threading.Lock(), dict[Grammar, Any]()
        self.vocabulary: Any = None

    def start(self, grammar: Grammar, reasoning: bool) -> Constraint:
        with self._lock:
            self.vocabulary = self.vocabulary or self._load_vocabulary(grammar)
            matcher = self._compiled.pop(grammar, None)
        matcher = matcher or self._compile(grammar)
        with self._lock:
            self._compiled[grammar] = matcher
            if len(self._compiled) > 64:
                del self._compiled[next(iter(self._compiled))]
            return Constraint(matcher.deep_copy(), self, reasoning)

    def masks(self, constraints: Mapping[tuple[int, int], Constraint], groups: int, rows: int) -> np.ndarray:
        """A bit for each token that each of a head's rows may draw. `constraints` are by group and row."""
        from llguidance.numpy import fill_next_token_bitmask_par

        masks = np.full((groups * rows, -(-self.vocabulary.vocab_size // 32)), -1, np.int32)
        if active := [(c.matcher, group * rows + row) for (group, row), c in constraints.items() if not c.reasoning]:
            fill_next_token_bitmask_par(self._threads, active, masks)
        return masks.reshape(groups, rows, -1)[..., : -(-self._vocab_size // 32)]

    @functools.cached_property
    def _threads(self) -> Any:
        import llguidance

        return llguidance.LLExecutor()

    def _load_vocabulary(self, grammar: Grammar) -> Any:
        import llguidance.hf

        if not self._eos_ids:
            raise InvalidArgumentError(f"{grammar.kind} needs an end token, and the checkpoint names none.")
        size = max(self._vocab_size, len(self._tokenizer.pretrained))
        try:
            return llguidance.hf.from_tokenizer(self._tokenizer.pretrained, size, self._eos_ids)
        except ValueError as error:
            raise InvalidArgumentError(f"{grammar.kind} cannot be used with this tokenizer: {error}") from None

    def _compile(self, grammar: Grammar) -> Any:
        import llguidance

        try:
            if grammar.kind == "json_schema":
                source = llguidance.LLMatcher.grammar_from_json_schema(grammar.text, _JSON_STYLE)
            else:
                source = llguidance.grammar_from("regex" if grammar.kind == "regex" else "ebnf", grammar.text)
            matcher = llguidance.LLMatcher(self.vocabulary, source, log_level=0)
        except Exception as error:  # The converter for EBNF raises nothing narrower.
            raise InvalidArgumentError(f"{grammar.kind} does not compile: {str(error)[:500]}") from None
        matcher.compute_bitmask()  # Shows a grammar that allows nothing.
        if matcher.is_error():
            raise InvalidArgumentError(f"{grammar.kind} does not compile: {_first_lines(matcher)}")
        return matcher


def _first_lines(matcher: Any) -> str:
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:500]
