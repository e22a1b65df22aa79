"""The marks around a model's reasoning."""

from typing import Literal, NamedTuple


class Reasoning(NamedTuple):
    """The marks, and where a prompt leaves the model."""

    begin: str
    end: str
    state: Literal["open", "optional", "closed"] = "optional"
    """With `optional`, the model may start its output with `begin`."""
    label: str = ""
    """A word that follows `begin`."""
    recurs: bool = False
    """Whether the marks also count once the answer has begun."""
