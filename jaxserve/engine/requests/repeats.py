"""Whether a request's text has begun to repeat itself, which is when NGRAM has something to copy."""

from collections.abc import Sequence


class Repeats:
    """The host's view is a step behind the device's, so it only decides whether the device looks for a match."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self._earlier = set(map(hash, zip(prompt, prompt[1:], prompt[2:-1], strict=False)))
        self._end = tuple(prompt[-3:])

    def add(self, token: int) -> None:
        self._earlier.add(hash(self._end))
        self._end = (*self._end[-2:], token)

    @property
    def found(self) -> bool:
        """Its last three tokens came earlier too. Two would match by chance in most sentences."""
        return hash(self._end) in self._earlier
