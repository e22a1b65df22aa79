"""LoRA adapters on the host: those that are loaded, and which of them the device's few slots hold."""

import hashlib
import itertools
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import jax
import numpy as np

from jaxserve.api import checks
from jaxserve.checkpoint.lora.adapters import Adapter, arrange, sites_of
from jaxserve.checkpoint.lora.own_weights import split
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.models.layers.decoder import EMBED, Decoder, OwnWeights
from jaxserve.models.layers.edits import LowRank
from jaxserve.models.layers.params import parameters

type Ranks = tuple[tuple[str, int], ...]
"""By `Linear.role`, the rank that each slot has room for. It grows when an adapter needs more."""
STRETCHED = " stretched"
"""After a role, in `Ranks`: its slots also have room for DoRA's factors."""


@dataclass(eq=False)
class Loaded:
    """Requests hold this, so they finish with it whatever becomes of its name."""

    digest: bytes
    layers: list[dict[str, LowRank]]
    ranks: dict[str, int]
    pinned: bool
    """Once it has a slot, it keeps it."""
    own: OwnWeights
    """On the devices, for as long as it is loaded."""
    number: int
    """Stands for it in a slot, which must not keep its weights alive, and on other hosts. From 1."""

    @property
    def from_weights(self) -> bool:
        """Whether it was computed from the model's weights, and so would be wrong for others."""
        return bool(self.own) or any(role.endswith(STRETCHED) for role in self.ranks)

    @property
    def own_in_trunk(self) -> OwnWeights:
        return {path: weight for path, weight in self.own.items() if path[0] not in ("head", "vision")}

    @property
    def own_in_tower(self) -> OwnWeights:
        return {path: weight for path, weight in self.own.items() if path[0] == "vision"}


class Adapters:
    """By name. Any thread may call it."""

    def __init__(self, max_rank: int | None, slots: int) -> None:
        self._max_rank, self._slots, self._lock = max_rank, slots, threading.Lock()
        self._loaded: dict[str, Loaded] = {}
        self._numbers = itertools.count(1)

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
        with self._lock:
            if loaded.pinned and len(others := self.pinned() - {self._loaded.get(name)}) + 1 >= self._slots:
                raise InvalidArgumentError(
                    f"pinned=True would pin {len(others) + 1} of the {self._slots} slots, and one must stay for other "
                    "adapters. Raise max_loras_per_batch, or unload a pinned adapter."
                )
            self._loaded[name] = loaded

    def from_weights(self) -> list[str]:
        return sorted(name for name, loaded in list(self._loaded.items()) if loaded.from_weights)

    def pinned(self) -> set[Loaded]:
        return {loaded for loaded in list(self._loaded.values()) if loaded.pinned}

    def unload(self, name: object) -> None:
        if not isinstance(name, str) or self._loaded.pop(name, None) is None:
            raise checks.refuse("lora_name", name, f"a loaded adapter's ({', '.join(self.names) or 'none is'})")

    def prepare(self, model: Decoder, adapter: Adapter, pinned: bool) -> Loaded:
        """Checks the adapter against the model, and copies it."""
        number, (rest, own) = next(self._numbers), split(model, adapter)
        with np.errstate(over="ignore", invalid="ignore"):
            layers = arrange(model, rest, sites_of(model), np)
        if not all(
            leaf.__array_namespace__().isfinite(leaf).all() for leaf in (*jax.tree.leaves(layers), *own.values())
        ):
            raise CheckpointError(
                f"The adapter holds NaN, infinity or a number too large for {model.dtype}. "
                "Its training may have diverged."
            )
        if self._max_rank is not None and adapter.rank > self._max_rank:
            raise InvalidArgumentError(f"The adapter has rank {adapter.rank}, but max_lora_rank is {self._max_rank}.")
        digest, ranks = hashlib.sha256(repr(adapter.scales).encode()), dict[str, int]()
        for leaf in jax.tree.leaves(adapter):
            digest.update(np.ascontiguousarray(leaf, np.float32).data)
        if own:  # A module that is saved whole has no scale to name it.
            digest.update(repr(sorted((name, sorted(module)) for name, module in adapter.modules.items())).encode())
        for role, low_rank in (entry for layer in layers for entry in layer.items()):
            ranks[role] = max(ranks.get(role, 0), -(-low_rank.b.shape[-1] // 8) * 8)
            ranks |= {} if low_rank.stretch is None else {role + STRETCHED: 1}
        like = {path: param.get_value() for path, param in parameters(model)}
        own = {path: jax.device_put(weight, like.get(path, like[EMBED]).sharding) for path, weight in own.items()}
        return Loaded(digest.digest(), layers, ranks, pinned, own, number)

    def widest(self, *more: Loaded) -> Ranks:
        return widest_ranks(each.ranks for each in (*list(self._loaded.values()), *more))


def widest_ranks(ranks: Iterable[Mapping[str, int]]) -> Ranks:
    return tuple(sorted(dict(sorted(entry for each in ranks for entry in each.items())).items()))
