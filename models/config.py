"""Typed reading of a checkpoint's `config.json`."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from jaxserve.errors import CheckpointError

_REMEDY = "Correct the file, or override the key with json_model_override_args."


class Settings:
    """One JSON object of a config. A null counts as absent; a key with no default is required."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def refuse(self, key: str, expected: str) -> CheckpointError:
        found = f"is {self.values[key]!r}" if key in self else "is missing"
        return CheckpointError(f"config.json: {self._prefix}{key} {found}, but must be {expected}. {_REMEDY}")

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not minimum <= value < 2**31:
            raise self.refuse(key, f"an integer of at least {minimum} and below 2**31")
        return value

    def number(self, key: str, default: float | None = None, *, allow_zero: bool = False) -> float:
        value: Any = self.values.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < 1e38 or (value == 0 and not allow_zero):
            raise self.refuse(key, "a positive number")
        return math.fabs(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise self.refuse(key, "true or false")
        return value

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        value = self.values.get(key, default)
        if not isinstance(value, str) or value not in supported:
            raise self.refuse(key, f"one of {', '.join(supported)}")
        return value

    def expect(self, **only: Any) -> None:
        """Refuses any of these keys that is there with another value than the one supported."""
        for key, value in only.items():
            if self.values.get(key, value) != value:
                raise self.refuse(key, json.dumps(value))

    def section(self, key: str) -> "Settings":
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self.refuse(key, "an object")
        return Settings(value, f"{self._prefix}{key}.")

    def with_defaults(self, **defaults: Any) -> "Settings":
        return Settings({**defaults, **self.values}, self._prefix)
