"""Tile sizes and compiler options per device, read from `tuning.json`. `benchmarks/tune.py` finds them.

The file maps an architecture such as "sm_90" to its tables, which come before the "default" ones. A table is a list of
entries; the first whose `up_to` bounds all hold for the problem is used.

A table whose name ends in `.fixed`, and that of `fixed_product`, serve deterministic inference. Attention's tile may
there depend only on the model. A product's may follow the rows, as long as every tile takes the same instruction and
adds up its inputs in order: on Hopper, 16-bit tiles therefore have at least 64 rows for each four warps.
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

    architecture: str = ""
    text: str = "{}"

    @classmethod
    def for_architecture(cls, architecture: str) -> "Tuning":
        devices = json.loads(TUNING_FILE.read_text())
        own = devices.get(architecture, {})
        return cls(
            architecture, json.dumps({name: own.get(name, []) + table for name, table in devices["default"].items()})
        )

    @classmethod
    def for_device(cls, device: Any) -> "Tuning":
        if device.platform != "gpu":
            return cls()
        return cls.for_architecture("sm_" + device.compute_capability.replace(".", ""))

    @property
    def has_fp8(self) -> bool:
        return int(self.architecture.removeprefix("sm_") or 0) >= 89

    @functools.cached_property
    def tables(self) -> dict[str, list[dict[str, Any]]]:
        return json.loads(self.text)

    def has_mosaic(self, op: str) -> bool:
        """Whether any entry in the op's tables, such as `op` and `op.decode`, names a Mosaic kernel."""
        tables = (table for name, table in self.tables.items() if name.split(".")[0] == op)
        return any("kernel" in entry for table in tables for entry in table)

    def tile(self, table: str, *, mosaic: bool = False, **problem: int) -> dict[str, Any]:
        """The settings for a problem of this size. Entries for a Mosaic kernel count only with `mosaic`."""
        for entry in self.tables[table]:
            if "kernel" in entry and not mosaic:
                continue
            if all(problem[name] <= bound for name, bound in entry.get("up_to", {}).items()):
                return {name: value for name, value in entry.items() if name != "up_to"}
        raise LookupError(f"tuning.json has no entry in {table!r} for {problem}")

    def with_fixed_orders(self) -> "Tuning":
        """A copy in which an op's `fixed` table, if it has one, takes the place of all its others."""
        fixed = {name: self.tables.get(f"{name.split('.')[0]}.fixed", table) for name, table in self.tables.items()}
        return Tuning(self.architecture, json.dumps(fixed))

    def with_tile(self, table: str, **settings: Any) -> "Tuning":
        """A copy that uses `settings` for every problem in `table`."""
        return Tuning(self.architecture, json.dumps({**self.tables, table: [settings]}))
