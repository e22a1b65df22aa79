"""Turning a growing list of ids into text that only ever grows, and finding stops in it."""

import bisect
import functools
from collections.abc import Sequence

import regex  # type: ignore[import-untyped]

from jaxserve.api.sampling_params import SamplingParams
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.text.grammar_trial import trials

_BROKEN = "\ufffd"
_CONTEXT = 6
_MOST_PENDING = 32
MAX_MATCH_CHARS = 4096
MAX_SEARCH_SECONDS = 1


class StopPattern:
    """Searched for on the worker's thread, so one that backtracks without end may hold it up only once."""

    def __init__(self, text: str) -> None:
        self.text, self._too_slow = text, False
        self._compiled = regex.compile(trials.source("stop_regex", text), cache_pattern=False)

    def match_end(self, text: str, start: int) -> int | None:
        if not self._too_slow:
            try:
                match = self._compiled.search(text, start, concurrent=False, timeout=MAX_SEARCH_SECONDS)
                return match.end() if match else None
            except TimeoutError:
                self._too_slow = True
        raise TimeoutError(f"A search for stop_regex took over {MAX_SEARCH_SECONDS} second. Make it simpler.")


_stop_pattern = functools.lru_cache(256)(StopPattern)


class TextStream:
    """A token's text depends on its neighbours: on leading spaces, and on characters split across tokens.

    So new ids are decoded behind a few settled ones, and what that adds is the new text. With no `prompt`, the output
    is a text of its own, whose first space some tokenizers drop. A token costs the same however long the text is.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams, keep: frozenset[int] = frozenset()
    ) -> None:
        """The special tokens in `keep` are never skipped."""
        self._tokenizer, self._params, self._keep = tokenizer, params, keep
        self._stops = _in_order(tuple(params.stop or ()))
        self._patterns = list(map(_stop_pattern, params.stop_regex or ()))
        self._context = list(prompt[-_CONTEXT:])
        self._known: str | None = None
        """The text of `_context` alone."""
        self._pending: list[int] = []
        self._tail, self._tail_added = "", 0
        """The text of `_pending`, which ends in an unfinished character, and how much of it is in `_text`."""
        self._text, self._searched, self._taken = "", 0, 0
        """The latest whole characters, and how many of them were searched for stops, and taken."""
        self._unsure = 0
        """From here on, `_text` may be the start of a stop string."""
        self._recent, self._ignored = "", 0
        """What patterns are searched in, and the end there of the last match that came too early to count."""
        self._stopped = False

    def push(self, ids: Sequence[int]) -> None:
        if self._known is None:
            self._known = self._start()
        self._pending += ids
        text = self._decode(self._context + self._pending)
        # Byte-fallback decoders garble a whole run of bytes, settled ones too, while its last character is unfinished.
        self._tail = text[len(self._known) :] if text.startswith(self._known) else self._decode(self._pending)
        if not self._tail.endswith(_BROKEN):
            self._add(len(self._tail))
            if alone := self._decode(self._pending):
                self._context, self._known = self._pending, alone
            elif self._tail or (not text and self._decode(self._pending * 2)):
                # A space, which decodes to nothing at the start of a text.
                self._context, self._known = self._context + self._pending, text
            self._pending, self._tail, self._tail_added = [], "", 0
            return
        self._add(len(self._tail.rstrip(_BROKEN)))
        if len(self._pending) > _MOST_PENDING:  # Invalid bytes. Only the last three can still become a character.
            unfinished = min(len(self._tail) - self._tail_added, 3)
            self._add(len(self._tail) - unfinished)
            self._context, self._pending = self._pending[-_CONTEXT:], []
            self._known = self._decode(self._context).removesuffix(_BROKEN * unfinished)
            self._tail, self._tail_added = _BROKEN * unfinished, 0

    def find_stop(self, *, ignore: bool = False) -> str | None:
        """The earliest stop string that the last push completed. The text is cut there."""
        text, stops = self._text, self._stops
        searched, self._searched = self._searched, len(text)
        starts = [(text.find(stop, max(searched - len(stop) + 1, self._unsure)), len(stop), stop) for stop in stops]
        if not ignore and (found := [match for match in starts if match[0] >= 0]):
            start, length, stop = min(found)
            self._text, self._stopped = text[: start + length if self._params.no_stop_trim else start], True
            return stop
        while rest := text[self._unsure :]:
            if (index := bisect.bisect_right(stops, rest)) < len(stops) and stops[index].startswith(rest):
                break
            self._unsure += 1
        return None

    def find_pattern(self, *, ignore: bool = False) -> str | None:
        """The first `stop_regex` that matches in the text so far. As in SGLang, the match stays in the text."""
        if (excess := len(self._recent) - 2 * MAX_MATCH_CHARS) > MAX_MATCH_CHARS:
            self._recent, self._ignored = self._recent[excess:], max(self._ignored - excess, 0)
        text = self._recent
        for pattern in self._patterns:
            while (end := pattern.match_end(text, max(self._ignored, len(text) - MAX_MATCH_CHARS))) is not None:
                if not ignore:
                    return pattern.text
                if end == self._ignored:
                    break
                self._ignored = end
        return None

    def take(self, *, last: bool) -> str:
        """The new text that later tokens cannot take back: without what may be the start of a stop string."""
        if last:
            return self._text[self._taken :] + ("" if self._stopped else self._tail[self._tail_added :])
        done = self._unsure if self._stops else len(self._text)
        shown = len(self._text) if self._params.no_stop_trim else done
        new, self._text = self._text[self._taken : shown], self._text[done:]
        self._searched, self._taken, self._unsure = len(self._text), shown - done, 0
        return new

    def _add(self, end: int) -> None:
        """The tail is sure up to `end`."""
        new, self._tail_added = self._tail[self._tail_added : end], max(end, self._tail_added)
        self._text += new
        if self._patterns:
            self._recent += new

    def _start(self) -> str:
        """Trims the prompt's tail until it starts on a character."""
        while (text := self._decode(self._context)).startswith(_BROKEN):
            del self._context[0]
        return text

    def _decode(self, ids: list[int]) -> str:
        params = self._params
        return self._tokenizer.decode(
            ids,
            skip_special=params.skip_special_tokens,
            keep=self._keep,
            space_specials=params.spaces_between_special_tokens,
        )


@functools.lru_cache(16)
def _in_order(stops: tuple[str, ...]) -> list[str]:
    return sorted(stops)
