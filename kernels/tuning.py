"""Tile sizes and compiler options per device, read from `tuning.json`. `benchmarks/tune.py` finds them.

The file maps a device kind to its tables, with "default" for any other GPU. A table is a list of entries; the first
whose `up_to` bounds all hold for the problem is used.
"""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TUNING_FILE = Path(__file__).with_name("tuning.json")


@dataclass(frozen=True)
class Tuning:
    """One device's tables, kept as JSON text so that they are hashable and are part of a program's cache key."""

    text: str = "{}"

    @classmethod
    def for_device(cls, device_kind: str) -> "Tuning":
        devices = json.loads(TUNING_FILE.read_text())
        own = devices.get(device_kind, {})
        return cls(json.dumps({name: own.get(name, []) + table for name, table in devices["default"].items()}))

    @functools.cached_property
    def tables(self) -> dict[str, list[dict[str, Any]]]:
        return json.loads(self.text)

    def tile(self, table: str, **problem: int) -> dict[str, Any]:
        """The settings for a problem of this size."""
        for entry in self.tables[table]:
            if all(problem[name] <= bound for name, bound in entry.get("up_to", {}).items()):
                return {name: value for name, value in entry.items() if name != "up_to"}
        raise LookupError(f"tuning.json has no entry in {table!r} for {problem}")

    def with_tile(self, table: str, **settings: Any) -> "Tuning":
        """A copy that uses `settings` for every problem in `table`."""
        return Tuning(json.dumps({**self.tables, table: [settings]}))
