"""Every program that the engine runs, each compiled for a bucket size when it is first needed."""

import functools
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.engine import sampling, trunk
from jaxserve.engine.compile_cache import CompileCache
from jaxserve.engine.limits import Limits
from jaxserve.kernels.ops import Ops
from jaxserve.models.layers.decoder import Decoder
from jaxserve.sharding.mesh import Layout

logger = logging.getLogger(__name__)

PAGE_UPDATE_BLOCK = 2048
_ROW_PROGRAMS = ("logits", "adjust", "truncate", "draw", "draw_greedy", "normalize", "top_logprobs", "pick_logprobs")


class _Recipe(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    updates_first: bool = False
    """The first argument is donated, and comes back first."""
    uses_model: bool = False
    """The last argument is the flat weights."""


class Programs:
    def __init__(self, model: Decoder, ops: Ops, layout: Layout, limits: Limits) -> None:
        self.compilations = 0
        self._ops, self._layout, self._limits = ops, layout, limits
        self._vocab_size, self._hidden_size, self._dtype = (
            model.config.vocab_size,
            model.config.hidden_size,
            model.dtype,
        )
        weights = jax.tree.leaves(model)
        self._structure: Any = jax.tree.structure(model)
        self._weights = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) for leaf in weights]
        # The structure holds every module's class and static attributes.
        self._description = repr((self._structure, ops, limits))
        self._disk = CompileCache(layout.devices)
        self._compiled: dict[tuple[str, int], jax.stages.Compiled] = {}
        self._tracing = threading.Lock()

        self._groups = layout.mesh.shape["data"]
        slots = limits.max_running + 1
        pages = {kind.window: kind.pages + 1 for kind in limits.kinds}
        pools: list[Any] = [
            jax.ShapeDtypeStruct(
                (self._groups * pages[spec.window], limits.page_size, *spec.shape),
                model.dtype,
                sharding=layout.sharding("groups", None, *spec.axes),
            )
            for spec in model.cache_specs
        ]
        self.state = trunk.State(pools, self._array(len(limits.kinds), slots, limits.table_width), self._array(slots))
        self.last_tokens = self._array(slots)
        self.tables = self._tables(slots)

    def __len__(self) -> int:
        return len(self._compiled)

    def __getitem__(self, key: tuple[str, int]) -> jax.stages.Compiled:
        """The program of this name, for this many tokens or rows."""
        if key not in self._compiled:
            self._compiled[key] = self._build(*key)
        return self._compiled[key]

    def compile_all(self) -> None:
        keys = [(name, size) for name in ("trunk", "take_rows") for size in reversed(self._limits.token_buckets)]
        keys += [(name, size) for name in _ROW_PROGRAMS for size in self._limits.row_buckets]
        keys += [("assign_pages", PAGE_UPDATE_BLOCK), ("set_table_row", 1)]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "jaxserve-compile") as threads:
            list(threads.map(self.__getitem__, keys))

    def _build(self, name: str, size: int) -> jax.stages.Compiled:
        recipe = self._recipe(name, size)
        description = repr((name, size, recipe.arguments, recipe.uses_model and self._description))
        if (program := self._disk.load(description)) is not None:
            return program
        started = time.perf_counter()
        results: Any = self._layout.sharding("groups")
        if name == "trunk":
            results = (jax.tree.map(lambda array: array.sharding, self.state), results)
        jitted = jax.jit(recipe.function, donate_argnums=(0,) if recipe.updates_first else (), out_shardings=results)
        with self._tracing:  # Tracing holds the GIL anyway, and Triton's front end is not safe in threads.
            lowered = jitted.lower(*recipe.arguments)
            self.compilations += 1
        program = lowered.compile(self._ops.compiler_options(size) if recipe.uses_model else None)
        logger.info("Compiled %s for %d in %.1f s.", name, size, time.perf_counter() - started)
        self._disk.store(description, program)
        return program

    def _recipe(self, name: str, size: int) -> _Recipe:
        limits, each_group = self._limits, jax.vmap
        max_rows = limits.row_buckets[-1]
        logits = self._array(size, self._vocab_size, dtype=jnp.float32)
        controls = self._array(max_rows, sampling.CONTROLS_WIDTH)

        def hidden(rows: int) -> jax.ShapeDtypeStruct:
            return self._array(rows, self._hidden_size, dtype=self._dtype)

        def run_trunk(state: trunk.State, last_tokens: jax.Array, buffer: jax.Array, weights: list[jax.Array]) -> Any:
            model = self._structure.unflatten(weights)
            return trunk.run_trunk(
                model, state, last_tokens, buffer, tokens=size, limits=limits, ops=self._ops, layout=self._layout
            )

        def run_logits(last_hidden: jax.Array, weights: list[jax.Array]) -> jax.Array:
            return self._structure.unflatten(weights).unembed(last_hidden[:, :size], norm=False)

        match name:
            case "trunk":
                buffer = self._array(sum(trunk.buffer_sizes(limits, size)))
                return _Recipe(run_trunk, (self.state, self.last_tokens, buffer, self._weights), True, True)
            case "logits":
                return _Recipe(run_logits, (hidden(max_rows), self._weights), uses_model=True)
            case "take_rows":
                return _Recipe(each_group(trunk.take_rows), (hidden(size), self._array(max_rows)))
            case "assign_pages":
                return _Recipe(each_group(trunk.assign_pages), (self.state.page_table, self._array(size, 4)), True)
            case "set_table_row":
                return _Recipe(each_group(sampling.set_table_row), (self.tables, self._array(), self._tables()), True)
            case "adjust":
                return _Recipe(each_group(sampling.adjust), (self.tables, logits, controls, self.last_tokens), True)
            case "truncate":
                return _Recipe(each_group(sampling.truncate), (logits, controls))
            case "draw" | "draw_greedy":
                draw = functools.partial(sampling.draw, random=name == "draw")
                return _Recipe(each_group(draw), (self.last_tokens, logits, controls), True)
            case "normalize":
                return _Recipe(each_group(sampling.normalize), (logits, logits, controls, self._array(size)))
            case "top_logprobs":
                return _Recipe(each_group(sampling.top_logprobs), (logits,))
            case "pick_logprobs":
                return _Recipe(each_group(sampling.pick_logprobs), (logits, self._array(size, sampling.PICK_WIDTH)))
        raise KeyError(name)

    def _array(self, *shape: int, dtype: DTypeLike = jnp.int32) -> Any:
        """The type of an array with `shape` for each group."""
        return jax.ShapeDtypeStruct((self._groups, *shape), dtype, sharding=self._layout.sharding("groups"))

    def _tables(self, *slots: int) -> sampling.Tables[Any]:
        return sampling.Tables(
            self._array(*slots, self._vocab_size), self._array(*slots, self._vocab_size, dtype=jnp.float32)
        )
