"""Checks of values that callers pass. Each returns the value in its plain Python form, or raises naming the field."""

import numbers
import reprlib
from collections.abc import Collection, Iterable

import numpy as np

from jaxserve.api import other_names
from jaxserve.errors import InvalidArgumentError


def refuse(name: str, value: object, expected: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is {reprlib.repr(value)}, but must be {expected}.")


def unknown(kind: str, name: object, known: Iterable[str]) -> InvalidArgumentError:
    known = sorted(known)
    hint = other_names.hint(str(name), known, repr) or f"The known ones are {', '.join(known)}."
    return InvalidArgumentError(f"Unknown {kind} {name!r}. {hint}")


def integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not low <= int(value) <= high:
        raise refuse(name, value, f"an integer from {low} to {high}")
    return int(value)


def number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """A number from `low` to `high`; with `above`, `low` itself is refused."""
    if isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool):
        plain = value.item() if isinstance(value, np.generic) else value
        if low < plain <= high or (plain == low and not above):
            return float(plain)
    raise refuse(
        name, value, f"a number above {low:g}, up to {high:g}" if above else f"a number from {low:g} to {high:g}"
    )


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise refuse(name, value, "True or False")
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise refuse(name, value, "a string")
    return value


def choice(name: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise refuse(name, value, f"one of {', '.join(allowed)}")
    return value


def as_list(value: object) -> object:
    """Arrays of any library, tuples and ranges become lists; anything else is returned as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def token_ids(name: str, value: object, vocab_size: int = 2**31) -> list[int]:
    ids = as_list(value)
    if not isinstance(ids, list):
        raise refuse(name, value, "a list of token ids")
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:  # The usual case, at C speed.
        return list(ids)
    return [integer(f"{name}[{index}]", token, 0, vocab_size - 1) for index, token in enumerate(ids)]


def floats(name: str, value: object, *shape: int | None) -> np.ndarray:
    """A copy in float32. A size of None may be anything but 0."""
    try:
        array = np.array(value, np.float32)
    except (TypeError, ValueError, RuntimeError):
        raise refuse(name, value, "an array of numbers") from None
    fits = array.ndim == len(shape) and all(want in (None, got) for want, got in zip(shape, array.shape, strict=True))
    if not fits or not array.size:
        wanted = ", ".join(str(size or "tokens") for size in shape)
        raise InvalidArgumentError(f"{name} has shape {list(array.shape)}, but must have [{wanted}].")
    if not np.isfinite(array).all():
        raise InvalidArgumentError(f"{name} holds NaN or infinity, but must be finite.")
    return array
