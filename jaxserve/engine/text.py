"""Turning a growing list of ids into text that only ever grows, and finding stop strings in it."""

from collections.abc import Sequence

from jaxserve.checkpoint.tokenizer import Tokenizer
from jaxserve.engine.sampling_params import SamplingParams

_BROKEN = "\ufffd"
_CONTEXT = 6


class TextStream:
    """A token's text depends on its neighbours: on leading spaces, and on characters split across tokens.

    So new ids are decoded behind a few settled ones, and what that adds is the new text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._stops = tuple(params.stop or ())
        self._context = list(prompt[-_CONTEXT:])
        self._known: str | None = None
        """The text of `_context` alone."""
        self._pending: list[int] = []
        self._settled = ""
        self._tail = ""
        """The text of `_pending`, which ends in an unfinished character."""
        self._searched = 0
        self._cut: int | None = None

    def push(self, ids: Sequence[int]) -> None:
        if self._known is None:
            self._known = self._start()
        self._pending += ids
        text = self._decode(self._context + self._pending)
        # Byte-fallback decoders garble a whole run of bytes, settled ones too, while its last character is unfinished.
        self._tail = text[len(self._known) :] if text.startswith(self._known) else self._decode(self._pending)
        if not self._tail.endswith(_BROKEN):
            self._settled += self._tail
            if alone := self._decode(self._pending):
                self._context, self._known = self._pending, alone
            elif self._tail:  # A space, which decodes to nothing at the start of a text.
                self._context, self._known = self._context + self._pending, text
            self._pending, self._tail = [], ""

    def find_stop(self, *, ignore: bool = False) -> str | None:
        """The earliest stop string that the last push completed. The text is cut there."""
        text = self._whole_characters()
        searched, self._searched = self._searched, len(text)
        starts = [(text.find(stop, max(searched - len(stop) + 1, 0)), len(stop), stop) for stop in self._stops]
        if ignore or not (found := [match for match in starts if match[0] >= 0]):
            return None
        start, length, stop = min(found)
        self._cut = start + length if self._params.no_stop_trim else start
        return stop

    def visible(self) -> str:
        """The text that later tokens cannot take back: without what may be the start of a stop string."""
        text = self._whole_characters()
        held = 0
        for stop in () if self._params.no_stop_trim else self._stops:
            held = next(
                (size for size in range(min(len(stop) - 1, len(text)), held, -1) if text.endswith(stop[:size])), held
            )
        return text[: len(text) - held]

    def final(self) -> str:
        return (self._settled + self._tail)[: self._cut]

    def _whole_characters(self) -> str:
        return self._settled + self._tail.rstrip(_BROKEN)

    def _start(self) -> str:
        """Trims the prompt's tail until it starts on a character."""
        while (text := self._decode(self._context)).startswith(_BROKEN):
            del self._context[0]
        return text

    def _decode(self, ids: list[int]) -> str:
        params = self._params
        return self._tokenizer.decode(
            ids, skip_special=params.skip_special_tokens, space_specials=params.spaces_between_special_tokens
        )
