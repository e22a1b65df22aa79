"""Typed reading of a checkpoint's `config.json`, and of its image processor's."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from jaxserve.errors import CheckpointError

_REMEDY = "Correct the file, or override the key with json_model_override_args."
_MOST = {"num_hidden_layers": 1024, "depth": 1024}
"""A model is built layer by layer before its size is checked, so a damaged count would never end."""
SMALLEST, LARGEST = 1e-20, 1e16
"""Within these, what is derived from a number stays finite in float32."""


class Arrangement(NamedTuple):
    """How to lay out the weights and the cache."""

    shares: int = 1
    """The devices that split the heads and the vocabulary."""
    fuse_shared: bool = True
    """Store a shared MLP as more experts, which every token takes."""
    fp8_cache: bool = False


def whole_numbers(value: Any) -> Any:
    """JSON has one kind of number, so some tools write 32 as 32.0. An object's entries are left to its own reader."""
    if isinstance(value, list):
        return [each if isinstance(each, list) else whole_numbers(each) for each in value]
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value


class Settings:
    """One JSON object of a config. A null counts as absent; a key with no default is required."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "", arrangement: Arrangement | None = None) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self._values.keys()
        self._prefix = prefix
        self.arrangement = arrangement or Arrangement()
        self.read: set[str] = set()
        """The keys that were asked for, whether or not they are there."""

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(self._prefix + key)
        return whole_numbers(self._values.get(key, default))

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def refuse(self, key: str, expected: str) -> CheckpointError:
        found = f"is {self.get(key)!r}" if key in self else "is missing"
        return CheckpointError(f"config.json: {self._prefix}{key} {found}, but must be {expected}. {_REMEDY}")

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        value, maximum = self.get(key, default), _MOST.get(key, 2**31 - 1)
        if type(value) is not int or not minimum <= value <= maximum:
            raise self.refuse(key, f"an integer from {minimum} to {maximum}")
        return value

    def integer_or_null(self, key: str, default: int | None) -> int | None:
        """For a key whose null means none, though its absence means `default`."""
        return None if key not in self and (default is None or key in self._nulls) else self.integer(key, default)

    def number(self, key: str, default: float | None = None, *, allow_zero: bool = False) -> float:
        value: Any = self.get(key, default)
        if type(value) not in (int, float) or not (SMALLEST <= value <= LARGEST or (value == 0 and allow_zero)):
            raise self.refuse(key, f"a positive number, from {SMALLEST:g} to {LARGEST:g}")
        return math.fabs(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.refuse(key, "true or false")
        return value

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in supported:
            raise self.refuse(key, f"one of {', '.join(supported)}")
        return value

    def by_layer(self, key: str, supported: tuple[str, ...], default: list[str]) -> list[str]:
        """One choice for each layer, as `default` has."""
        kinds = self.get(key, default)
        if not isinstance(kinds, list) or len(kinds) != len(default) or any(kind not in supported for kind in kinds):
            raise self.refuse(key, f"a list of {' or '.join(supported)} for each of the {len(default)} layers")
        return kinds

    def expect(self, **only: Any) -> None:
        """Refuses any of these keys that is there with another value than the one supported."""
        for key, value in only.items():
            if self.get(key, value) != value:
                raise self.refuse(key, json.dumps(value))

    def section(self, key: str) -> Self:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.refuse(key, "an object")
        section = type(self)(value, f"{self._prefix}{key}.", self.arrangement)
        section.read = self.read
        return section

    def with_values(self, **values: Any) -> "Settings":
        settings = self.with_defaults()
        settings._values |= values
        return settings

    def with_defaults(self, **defaults: Any) -> "Settings":
        settings = Settings({**defaults, **self._values}, self._prefix, self.arrangement)
        settings.read, settings._nulls = self.read, self._nulls
        return settings


type Channels = tuple[float, ...]


class PixelSettings(Settings):
    """`preprocessor_config.json`."""

    def refuse(self, key: str, expected: str) -> CheckpointError:
        return CheckpointError(
            f"preprocessor_config.json: {self._prefix}{key} is {self.get(key)!r}, but must be {expected}. "
            "Correct the file, or override the key with mm_process_config."
        )

    def resample(self, default: int) -> int:
        if type(number := self.get("resample", default)) is bool or not isinstance(number, int) or not 0 <= number <= 5:
            raise self.refuse("resample", "one of Pillow's filters, 0 to 5")
        return number

    def normalization(self, mean: Any, std: Any, *, by_default: bool = True) -> tuple[Channels, Channels]:
        """What multiplies each channel's bytes, and what is then added. The arguments are for absent keys."""
        self.expect(do_convert_rgb=True, do_center_crop=False)
        factor = self.number("rescale_factor", 1 / 255) if self.flag("do_rescale", True) else 1.0
        means, stds = [0.0] * 3, [1.0] * 3
        if self.flag("do_normalize", by_default):
            means, stds = self._channels("image_mean", mean), self._channels("image_std", std)
        if min(stds) <= 0:
            raise self.refuse("image_std", "positive")
        return tuple(factor / each for each in stds), tuple(-m / s for m, s in zip(means, stds, strict=True))

    def _channels(self, key: str, default: Any) -> list[float]:
        value = self.get(key, default)
        values = list(value) if isinstance(value, list | tuple) else [value] * 3
        if len(values) != 3 or not all(type(each) in (int, float) and abs(each) < 1e38 for each in values):
            raise self.refuse(key, "a number, or one for each of red, green and blue")
        return values
