"""The engine's programs, each compiled for a bucket size when it is first needed."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax

from jaxserve.engine.compile_cache import CompileCache
from jaxserve.engine.drafters import Drafter
from jaxserve.engine.extras import PLAIN, Variant
from jaxserve.engine.limits import Limits
from jaxserve.engine.recipes import Recipes
from jaxserve.kernels.ops import Ops
from jaxserve.models.layers.decoder import Decoder
from jaxserve.sharding.mesh import Layout

type Key = tuple[str, int] | tuple[str, int, Variant]


class Programs:
    def __init__(self, model: Decoder, drafter: Drafter | None, ops: Ops, layout: Layout, limits: Limits) -> None:
        self.recipes = Recipes(model, drafter, ops, layout, limits)
        self._ops = ops
        # The structure holds every module's class and static attributes.
        self._description = repr((self.recipes.structure, ops, limits))
        self._disk = CompileCache(layout.devices)
        self._compiled: dict[Key, jax.stages.Compiled] = {}
        # XLA would share its autotuning among hosts, and wait for ever on one that has the program on disk.
        spans_gpu_hosts = layout.devices != layout.local_devices and layout.devices[0].platform == "gpu"
        self._options = {"xla_gpu_shard_autotuning": False} if spans_gpu_hosts else {}

    @property
    def compilations(self) -> int:
        return self._disk.compilations

    def __len__(self) -> int:
        return len(self._compiled)

    def __getitem__(self, key: Key) -> jax.stages.Compiled:
        """The program of this name, for this many tokens or rows."""
        key = key[:2] if key[2:] == (PLAIN,) else key
        if key not in self._compiled:
            self._compiled[key] = self._build(*key)
        return self._compiled[key]

    def compile_all(self) -> None:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "jaxserve-compile") as threads:
            list(threads.map(self.__getitem__, self.recipes.keys()))

    def clear(self) -> None:
        self._compiled.clear()

    def _build(self, name: str, size: int, variant: Variant = PLAIN) -> jax.stages.Compiled:
        recipe = self.recipes(name, size, variant)
        description = repr((name, size, variant, recipe.arguments, recipe.uses_model and self._description))
        tuned = self._ops.compiler_options(size * recipe.rows_each, name == "trunk") if recipe.uses_model else {}
        return self._disk.program(
            f"{name} for {size}", description, lambda: recipe.trace().lower(), self._options | tuned
        )
