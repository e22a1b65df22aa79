"""What each of the engine's programs computes, and the types of its arguments. It needs no device and no weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.engine import sampling, trunk
from jaxserve.engine.limits import Limits
from jaxserve.kernels.ops import Ops
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.params import parameter_types
from jaxserve.sharding.mesh import Layout

_ROW_PROGRAMS = ("logits", "adjust", "truncate", "draw", "draw_greedy", "normalize", "top_logprobs", "pick_logprobs")


class Recipe(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: Any
    """Their shardings. What the host reads is on every device, since it may have none of some group's."""
    updates_first: bool = False
    """The first argument is donated, and comes back first."""
    uses_model: bool = False
    """The last argument is the flat weights."""

    def trace(self) -> jax.stages.Traced:
        donated = (0,) if self.updates_first else ()
        return jax.jit(self.function, donate_argnums=donated, out_shardings=self.results).trace(*self.arguments)


class Recipes:
    def __init__(self, model: Decoder, ops: Ops, layout: Layout, limits: Limits) -> None:
        self._ops, self._layout, self._limits = ops, layout, limits
        self._config, self._dtype, self._experts_per_token = model.config, model.dtype, model.experts_per_token
        self._weights = parameter_types(model, layout)
        self.structure: Any = jax.tree.structure(model)
        self.everywhere = layout.sharding()

        slots = limits.max_running + 1
        pages = {kind.window: kind.pages + 1 for kind in limits.kinds}
        pools: list[Any] = [
            jax.ShapeDtypeStruct(
                (layout.groups * pages[spec.window], limits.page_size, *spec.shape),
                model.dtype,
                sharding=layout.sharding("groups", None, *spec.axes),
            )
            for spec in model.cache_specs
        ]
        self.state = trunk.State(pools, self._array(len(limits.kinds), slots, limits.table_width), self._array(slots))
        self.last_tokens = self._array(slots)
        self.tables = self._tables(slots)

    def keys(self) -> list[tuple[str, int]]:
        """The name and size of every program, the slowest to compile first."""
        by_tokens = ["trunk", "take_rows"] + ["share"] * (self._experts_per_token > 0 and self._layout.groups > 1)
        return [
            *((name, size) for name in by_tokens for size in reversed(self._limits.token_buckets)),
            *((name, size) for name in _ROW_PROGRAMS for size in self._limits.row_buckets),
            ("assign_pages", trunk.PAGE_BLOCK),
            ("set_table_row", 1),
        ]

    def __call__(self, name: str, size: int) -> Recipe:
        limits, each_group = self._limits, self._layout.each_group
        own, everywhere = self._layout.sharding("groups"), self.everywhere
        max_rows = limits.row_buckets[-1]
        logits = self._array(size, self._config.vocab_size, dtype=jnp.float32)
        controls = self._array(max_rows, sampling.CONTROLS_WIDTH)

        def hidden(rows: int) -> jax.ShapeDtypeStruct:
            return self._array(rows, self._config.hidden_size, dtype=self._dtype)

        def run_trunk(state: trunk.State, last_tokens: jax.Array, buffer: jax.Array, weights: list[jax.Array]) -> Any:
            model = self.structure.unflatten(weights)
            return trunk.run_trunk(
                model, state, last_tokens, buffer, tokens=size, limits=limits, ops=self._ops, layout=self._layout
            )

        def run_logits(last_hidden: jax.Array, weights: list[jax.Array]) -> jax.Array:
            return self.structure.unflatten(weights).unembed(last_hidden[:, :size], norm=False)

        match name:
            case "trunk":
                inputs = (self.state, self.last_tokens, self._array(sum(trunk.buffer_sizes(limits, size))))
                results = (jax.tree.map(lambda array: array.sharding, self.state), own)
                return Recipe(run_trunk, (*inputs, self._weights), results, updates_first=True, uses_model=True)
            case "logits":
                return Recipe(run_logits, (hidden(max_rows), self._weights), own, uses_model=True)
            case "take_rows":
                return Recipe(each_group(trunk.take_rows), (hidden(size), self._array(max_rows)), own)
            case "share":
                experts = self._array(size, self._config.num_layers, self._experts_per_token)
                return Recipe(lambda experts: experts, (experts,), everywhere)
            case "assign_pages":
                return Recipe(each_group(trunk.assign_pages), (self.state.page_table, self._array(size, 4)), own, True)
            case "set_table_row":
                return Recipe(
                    each_group(sampling.set_table_row), (self.tables, self._array(), self._tables()), own, True
                )
            case "adjust":
                return Recipe(each_group(sampling.adjust), (self.tables, logits, controls, self.last_tokens), own, True)
            case "truncate":
                return Recipe(each_group(sampling.truncate), (logits, controls), own)
            case "draw" | "draw_greedy":
                draw = each_group(functools.partial(sampling.draw, random=name == "draw"))
                return Recipe(draw, (self.last_tokens, logits, controls), (own, everywhere), True)
            case "normalize":
                tokens = self._array(size).update(sharding=everywhere)
                return Recipe(each_group(sampling.normalize), (logits, logits, controls, tokens), (own, everywhere))
            case "top_logprobs":
                return Recipe(each_group(sampling.top_logprobs), (logits,), everywhere)
            case "pick_logprobs":
                ids = self._array(size, sampling.PICK_WIDTH)
                return Recipe(each_group(sampling.pick_logprobs), (logits, ids), everywhere)
        raise KeyError(name)

    def _array(self, *shape: int, dtype: DTypeLike = jnp.int32) -> Any:
        """The type of an array with `shape` for each group."""
        return jax.ShapeDtypeStruct((self._layout.groups, *shape), dtype, sharding=self._layout.sharding("groups"))

    def _tables(self, *slots: int) -> sampling.Tables[Any]:
        shape = (*slots, self._config.vocab_size)
        return sampling.Tables(self._array(*shape), self._array(*shape, dtype=jnp.float32))
