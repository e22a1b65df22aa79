"""Failed rows, grouped by what went wrong."""

import re
from dataclasses import dataclass, field

_PARTICULAR = re.compile(r"(?<= is )[^,]{1,200}(?=, but)|'[^']*'(?!\.)|\d[\d,.]*")
"""What differs between two messages of one cause: values and numbers. A name that ends a sentence is the cause."""
_MOST_KEPT, _MOST_SHOWN, _LINES_SHOWN = 1000, 10, 5


@dataclass
class _Cause:
    message: str
    rows: int = 0
    lines: list[int] = field(default_factory=list)


class Causes:
    def __init__(self) -> None:
        self._causes: dict[str, _Cause] = {}
        self.rows = 0

    def add(self, line: int, message: str) -> None:
        self.rows += 1
        key = _PARTICULAR.sub("", message := message.removeprefix(f"Line {line}: ")[:400])
        if key in self._causes or len(self._causes) < _MOST_KEPT:
            cause = self._causes.setdefault(key, _Cause(message))
            cause.message = message if line < min(cause.lines, default=line) else cause.message
            cause.rows, cause.lines = cause.rows + 1, sorted([*cause.lines, line])[:_LINES_SHOWN]

    def describe(self) -> list[str]:
        """A line for each of the commonest, with its first row's message."""
        shown = sorted(self._causes.values(), key=lambda cause: (-cause.rows, cause.lines))[:_MOST_SHOWN]
        lines = [
            f"{cause.rows:>8,}  line {', '.join(map(str, cause.lines))}{', ...' * (cause.rows > _LINES_SHOWN)}: "
            f"{cause.message}"
            for cause in shown
        ]
        rest = self.rows - sum(cause.rows for cause in shown)
        return lines + [f"{rest:>8,}  of other causes"] * bool(rest)
