"""Looks for marks in a text that arrives in pieces.

Its readers are generators, which yield when they need more text. So a parser reads from top to bottom as if it had the
whole text, and its result cannot depend on where the pieces were cut.
"""

import functools
import re
from collections.abc import Callable, Generator

type Reading[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False

    def add(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def until(self, marks: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Takes the first of `marks` to come, and gives `sink` the text before it. None if the text ends first."""
        whole, begun, longest = _patterns(marks)
        while True:
            found = whole.search(self._text, self._at)
            unsure = None if self._ended else begun.search(self._text, max(self._at, len(self._text) - longest))
            if found and not (unsure and unsure.start() < found.start()):  # One mark may lie within another.
                break
            self._pass(unsure.start() if unsure else len(self._text), sink)
            if self._ended:
                return None
            yield
        self._pass(found.start(), sink)
        self._at = found.end()
        return found[0]

    def put_back(self, mark: str) -> None:
        """The mark that `until` has just taken."""
        self._at -= len(mark)

    def takes(self, mark: str, sink: Sink) -> Reading[bool]:
        """Gives `sink` any white space, and then `mark` if that comes next."""
        if comes := (yield from self.comes(mark, sink)):
            self._pass(self._at + len(mark), sink)
        return comes

    def comes(self, mark: str, sink: Sink) -> Reading[bool]:
        """Gives `sink` any white space, and says whether `mark` comes next."""
        while not (yield from self.at_end(sink)):
            ahead = self._text[self._at : self._at + len(mark)]
            if ahead == mark or self._ended or not mark.startswith(ahead):
                return ahead == mark
            yield
        return False

    def at_end(self, sink: Sink) -> Reading[bool]:
        """Gives `sink` any white space, and says whether the text ends there."""
        while True:
            self._pass(next(_SPACE.finditer(self._text, self._at)).end(), sink)
            if self._ended or self._at < len(self._text):
                return self._at == len(self._text)
            yield

    def _pass(self, end: int, sink: Sink) -> None:
        if end > self._at:
            sink(self._text[self._at : end])
            self._at = end


@functools.cache
def _patterns(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For any of the marks, and for the start of one at the text's end. Then the length of the longest."""
    starts = [re.escape(mark[:size]) + r"\Z" for mark in marks for size in range(1, len(mark))]
    whole = re.compile("|".join(map(re.escape, marks)) or "(?!)")
    return whole, re.compile("|".join(starts) or "(?!)"), max(map(len, marks), default=0)
