"""LoRA adapters on the host: those that are loaded, and which of them the device's few slots hold."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxserve.checkpoint.adapters import Adapter, arrange, sites_of
from jaxserve.engine import checks
from jaxserve.engine.recent import Recent
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.edits import LowRank

type Ranks = tuple[tuple[str, int], ...]
"""By `Linear.role`, the rank that each slot has room for. It grows when an adapter needs more."""


@dataclass(eq=False)
class Loaded:
    """Requests hold this, so they finish with it whatever becomes of its name."""

    digest: bytes
    layers: list[dict[str, LowRank]]
    ranks: dict[str, int]


class Adapters:
    """By name. Any thread may call it."""

    def __init__(self, max_rank: int | None) -> None:
        self._max_rank = max_rank
        self._loaded: dict[str, Loaded] = {}

    @property
    def names(self) -> list[str]:
        return sorted(self._loaded)

    @property
    def digests(self) -> dict[str, str]:
        return {name: loaded.digest.hex()[:32] for name, loaded in sorted(self._loaded.items())}

    def __getitem__(self, name: object) -> Loaded:
        if not isinstance(name, str) or (loaded := self._loaded.get(name)) is None:
            raise checks.refuse(
                "lora_path", name, f"the name of a loaded adapter ({', '.join(self.names) or 'none is'})"
            )
        return loaded

    def __setitem__(self, name: str, loaded: Loaded) -> None:
        self._loaded[name] = loaded

    def unload(self, name: object) -> None:
        if not isinstance(name, str) or self._loaded.pop(name, None) is None:
            raise checks.refuse("lora_name", name, f"a loaded adapter's ({', '.join(self.names) or 'none is'})")

    def prepare(self, model: Decoder, adapter: Adapter) -> Loaded:
        """Checks the adapter against the model, and copies it."""
        sites = sites_of(model)
        layers = arrange(model, adapter, sites, np)
        if self._max_rank is not None and adapter.rank > self._max_rank:
            raise InvalidArgumentError(f"The adapter has rank {adapter.rank}, but max_lora_rank is {self._max_rank}.")
        digest, ranks = hashlib.sha256(repr(adapter.scales).encode()), dict[str, int]()
        for leaf in jax.tree.leaves(adapter):
            if not np.isfinite(values := np.ascontiguousarray(leaf, np.float32)).all():
                raise CheckpointError("The adapter holds NaN or infinity. Its training may have diverged.")
            digest.update(values.data)
        for role, low_rank in (entry for layer in layers for entry in layer.items()):
            ranks[role] = max(ranks.get(role, 0), -(-low_rank.a.shape[1] // 8) * 8)
        return Loaded(digest.digest(), layers, ranks)

    def widest(self, *more: Loaded) -> Ranks:
        return _joined(each.ranks for each in (*list(self._loaded.values()), *more))


def _joined(ranks: Iterable[Mapping[str, int]]) -> Ranks:
    return tuple(sorted(dict(sorted(entry for each in ranks for entry in each.items())).items()))


class LoraInput(NamedTuple):
    ranks: Ranks
    writes: list[tuple[int, Loaded]]
    """The slots to fill before the step."""


class AdapterSlots:
    def __init__(self, count: int, adapters: Adapters) -> None:
        self._adapters, self._slots = adapters, Recent[Any](count)
        self._ranks: Ranks = ()

    def __getitem__(self, adapter: Any) -> int:
        return -1 if adapter is None else self._slots[adapter]

    def hold(self, adapters: list[Any]) -> LoraInput:
        """Gives each of one step's adapters a slot. Slots that grow do so for all that are loaded, to compile once."""
        if any(adapter not in self._slots for adapter in adapters):
            ranks = _joined(map(dict, (self._ranks, self._adapters.widest(*adapters))))
            if ranks != self._ranks:
                self._ranks = ranks
                self._slots.clear()
        return LoraInput(self._ranks, [(self._slots[adapter], adapter) for adapter in self._slots.hold(adapters)])
