"""What each of the engine's programs computes, and the types of its arguments. It needs no device and no weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.engine import sampling, speculation, trunk
from jaxserve.engine.adapters import Ranks
from jaxserve.engine.drafters import Drafter
from jaxserve.engine.extras import PLAIN, Extras, SteeringBank, Variant, lora_types, set_adapter
from jaxserve.engine.image_bank import BATCH_SIZES, encode_images
from jaxserve.engine.limits import Limits
from jaxserve.engine.unread import keeping_unread
from jaxserve.kernels.ops import Ops
from jaxserve.models.layers.context import CacheSpec
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.params import parameter_types
from jaxserve.sharding.mesh import Layout

_ROW_PROGRAMS = (
    *("logits", "adjust", "mask", "truncate", "truncate_by_mass", "draw", "draw_greedy", "embed_rows"),
    *("normalize", "top_logprobs", "pick_logprobs"),
)


class Recipe(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: Any
    """Their shardings. What the host reads is on every device, since it may have none of some group's."""
    updates_first: bool = False
    """The first argument is donated, and comes back first."""
    uses_model: bool = False
    """The last argument is the flat weights."""
    rows_each: int = 1
    """The rows that it multiplies for each unit of its size."""
    recycles: bool = False
    """The next argument is donated too. Whether or not it is read, it lends its memory to the results."""

    def trace(self) -> jax.stages.Traced:
        donated = range(self.updates_first + self.recycles)
        function = keeping_unread(self.function) if self.recycles else self.function
        return jax.jit(function, donate_argnums=donated, out_shardings=self.results).trace(*self.arguments)


class Recipes:
    def __init__(self, model: Decoder, drafter: Drafter | None, ops: Ops, layout: Layout, limits: Limits) -> None:
        self._ops, self._layout, self._limits = ops, layout, limits
        self._config, self._dtype, self._experts_per_token = model.config, model.dtype, model.experts_per_token
        self._weights = parameter_types((model, drafter), layout)
        self.structure: Any = jax.tree.structure((model, drafter))
        numbered, own = jax.tree.unflatten(self.structure, range(len(self._weights)))
        numbered.layers = numbered.vision = None
        self._outer_structure: Any = jax.tree.structure((numbered, own))
        self.outer = jax.tree.leaves((numbered, own))
        """The weights outside the target's layers, by number. Even an argument that is not used slows a dispatch."""
        self._outer_weights = [self._weights[index] for index in self.outer]
        self.everywhere = layout.sharding()

        slots = limits.max_running + 1
        pages = {kind.window: kind.pages + 1 for kind in limits.kinds}

        def pool(spec: CacheSpec) -> Any:
            shape = (layout.groups * pages[spec.window], limits.page_size, *spec.shape)
            sharding = layout.sharding("groups", None, *spec.axes)
            return jax.ShapeDtypeStruct(shape, spec.dtype(model.dtype), sharding=sharding)

        bank = None
        if model.vision is not None:
            self._image_size, self._patches = model.vision.tower.image_size, model.vision.tower.positions.shape[0]
            bank = self._whole(limits.image_slots, limits.image_tokens, model.config.hidden_size, dtype=model.dtype)
        table = self._array(len(limits.kinds), slots, limits.table_width)
        self.state = trunk.State(list(map(pool, model.cache_specs)), table, self._array(slots), bank)
        self.last_tokens = self._array(slots)
        self.tables = self._tables(slots)
        self.steering = self._steering(slots)
        self.guesses = self.memory = None
        if drafter is not None:
            self._feature_size = drafter.feature_size
            self.guesses = sampling.Guesses(*[self._array(slots, limits.drafts)] * 2)
            states = self._array(slots, drafter.state_size, dtype=model.dtype)
            self.memory = speculation.Memory(list(map(pool, drafter.cache_specs)), states)

    def keys(self) -> list[tuple[str, int]]:
        """The name and size of every program, the slowest to compile first."""
        by_tokens = ["trunk", "take_rows"] + ["share"] * (self._experts_per_token > 0 and self._layout.groups > 1)
        drafts = self.memory is not None
        by_tokens += ["remember"] * drafts
        return [
            *(("propose", size) for size in self._limits.drafting_buckets if drafts),
            *(("encode_images", size) for size in BATCH_SIZES if self._limits.image_slots),
            *((name, size) for name in by_tokens for size in reversed(self._limits.token_buckets)),
            *((name, size) for name in [*_ROW_PROGRAMS, *["accept"] * drafts] for size in self._limits.row_buckets),
            ("assign_pages", trunk.PAGE_BLOCK),
            ("set_table_row", 1),
        ]

    def __call__(self, name: str, size: int, variant: Variant = PLAIN) -> Recipe:
        limits, each_group = self._limits, self._layout.each_group
        own, everywhere = self._layout.sharding("groups"), self.everywhere
        max_rows = limits.row_buckets[-1]
        logits = self._array(size, self._config.vocab_size, dtype=jnp.float32)
        controls = self._array(max_rows, sampling.CONTROLS_WIDTH)

        def hidden(rows: int) -> jax.ShapeDtypeStruct:
            return self._array(rows, self._config.hidden_size, dtype=self._dtype)

        def run_trunk(
            state: trunk.State, _: Any, last_tokens: Any, drafts: Any, buffer: jax.Array, extras: Any, weights: Any
        ) -> Any:
            model, drafter = self.structure.unflatten(weights)
            setting = {"drafter": drafter, "tokens": size, "limits": limits, "ops": self._ops, "layout": self._layout}
            return trunk.run_trunk(
                model, state, last_tokens, drafts, buffer, extras, returns_states=variant.returns_states, **setting
            )

        def run_logits(_: Any, last_hidden: jax.Array, weights: list[jax.Array]) -> jax.Array:
            return self._outer_structure.unflatten(weights)[0].unembed(last_hidden[:, :size], norm=False)

        def run_tower(
            bank: jax.Array, slots: jax.Array, pixels: jax.Array, norm: jax.Array, weights: list[jax.Array]
        ) -> Any:
            # Every device encodes every image. The kernels still need a `shard_map` around them.
            encode = self._layout.map(functools.partial(encode_images, ops=self._ops), [()] * 5, ())
            return encode(bank, slots, pixels, norm, self.structure.unflatten(weights)[0].vision)

        match name:
            case "encode_images":
                pixels = self._whole(size, self._image_size, self._image_size, 3, dtype=jnp.uint8)
                images = (self.state.images, self._whole(size), pixels, self._whole(2, 3, dtype=jnp.float32))
                return Recipe(run_tower, (*images, self._weights), everywhere, True, True, self._patches)
            case "embed_rows":
                return Recipe(lambda rows: trunk.embed_rows(rows[:, :size]), (hidden(max_rows),), everywhere)
            case "trunk":
                buffer = self._array(sum(trunk.buffer_sizes(limits, size)))
                inputs = (
                    self.state,
                    self.recycled(name, size),
                    self.last_tokens,
                    self.guesses and self.guesses.drafts,
                    buffer,
                    self._extras(size, variant),
                )
                results = (_shardings(self.state), trunk.TrunkOutput._make([own] * 5 + [everywhere]))
                return Recipe(run_trunk, (*inputs, self._weights), results, True, True, recycles=True)
            case "logits":
                arguments = (self.recycled(name, size), hidden(max_rows), self._outer_weights)
                return Recipe(run_logits, arguments, own, uses_model=True, recycles=True)
            case "take_rows":
                return Recipe(each_group(trunk.take_rows), (hidden(size), self._array(max_rows)), own)
            case "share":
                return Recipe(lambda experts: experts, (self._experts(size),), everywhere)
            case "assign_pages":
                return Recipe(each_group(trunk.assign_pages), (self.state.page_table, self._array(size, 4)), own, True)
            case "set_table_row":
                return Recipe(each_group(trunk.set_row), (self.tables, self._array(), self._tables()), own, True)
            case "set_steering":
                return Recipe(each_group(trunk.set_row), (self.steering, self._array(), self._steering()), own, True)
            case "set_adapter":
                bank = self.lora(variant.ranks)
                return Recipe(set_adapter, (bank, self._whole(), self.lora(variant.ranks, 1)), _shardings(bank), True)
            case "adjust":
                history = (self.last_tokens, self.guesses)
                return Recipe(each_group(sampling.adjust), (self.tables, logits, controls, *history), own, True)
            case "mask":
                return Recipe(each_group(sampling.mask), (logits, self._array(size, -(-logits.shape[2] // 32))), own)
            case "truncate" | "truncate_by_mass":
                truncate = functools.partial(sampling.truncate, counts=name == "truncate")
                return Recipe(each_group(truncate), (logits, controls), own)
            case "draw" | "draw_greedy":
                draw = each_group(functools.partial(sampling.draw, random=name == "draw"))
                drawn = (self.last_tokens, self.recycled(name, size), logits, controls)
                return Recipe(lambda last, _, *rest: draw(last, *rest), drawn, (own, everywhere), True, recycles=True)
            case "normalize":
                tokens = self._whole(self._layout.groups, size)
                return Recipe(each_group(sampling.normalize), (logits, logits, controls, tokens), (own, everywhere))
            case "top_logprobs":
                return Recipe(each_group(sampling.top_logprobs), (logits,), everywhere)
            case "pick_logprobs":
                ids = self._array(size, sampling.PICK_WIDTH)
                return Recipe(each_group(sampling.pick_logprobs), (logits, ids), everywhere)
        return self._for_speculation(name, size, controls)

    def _for_speculation(self, name: str, size: int, controls: Any) -> Recipe:
        if self.guesses is None:
            raise KeyError(name)
        own, slots = (
            self._layout.sharding("groups"),
            speculation.Slots(self.state.lengths, self.last_tokens, self.guesses),
        )

        def with_models(function: Callable[..., Any], step: Any, results: Any) -> Recipe:
            def run(*arguments: Any) -> Any:
                model, drafter = self._outer_structure.unflatten(arguments[-1])
                return function(
                    speculation.Setting(model, drafter, self._limits, self._ops, self._layout), *arguments[:-1]
                )

            return Recipe(
                run, (self.memory, slots, self.state.page_table, step, self._outer_weights), results, True, True
            )

        match name:
            case "propose":
                rows = self._array(size, trunk.ROW_WIDTH)
                return with_models(speculation.propose, rows, (_shardings(self.memory), own))._replace(recycles=True)
            case "accept":
                inputs = (slots, self._whole(self._layout.groups, size), controls)
                accept = self._layout.each_group(speculation.accept)
                return Recipe(accept, inputs, (own, self.everywhere), True, recycles=True)
            case "remember":
                return with_models(speculation.remember, self._seen(size), _shardings(self.memory))
        raise KeyError(name)

    def lora(self, ranks: Ranks, slots: int | None = None) -> Any:
        model, _ = self.structure.unflatten(self._weights)
        return lora_types(model, self._layout, ranks, slots or self._limits.lora_slots)

    def recycled(self, name: str, size: int) -> Any:
        """The results that a trunk, the logits or a draw write over those of an earlier run.

        XLA updates every node of a CUDA graph whose addresses have moved, and new results would also move a step's
        scratch memory. That takes the host longer than a small step takes the GPU. A large one has the time.
        """
        rows = self._limits.row_buckets[-1]
        if name in ("draw", "draw_greedy"):
            return self._whole(self._layout.groups, size)
        if name == "logits":
            return self._array(size, self._config.vocab_size, dtype=jnp.float32) if size <= 32 else None
        if size > rows:
            return None
        return trunk.TrunkOutput(
            self._array(size, self._config.hidden_size, dtype=self._dtype),
            self._array(rows, self._config.hidden_size, dtype=self._dtype),
            self._array(rows, sampling.CONTROLS_WIDTH),
            self._experts(size) if self._experts_per_token else None,
            None if self.memory is None else self._seen(size),
            None,
        )

    def _experts(self, tokens: int) -> Any:
        return self._array(tokens, self._config.num_layers, self._experts_per_token)

    def _seen(self, tokens: int) -> trunk.Seen:
        rows = self._array(min(tokens, self._limits.max_running), trunk.ROW_WIDTH)
        return trunk.Seen(self._array(tokens), rows, self._array(tokens, self._feature_size, dtype=self._dtype))

    def _extras(self, tokens: int, variant: Variant) -> Extras | None:
        if variant._replace(returns_states=False) == PLAIN:
            return None
        return Extras(
            self._array(min(tokens, self._limits.max_running), 2),
            self.lora(variant.ranks) if variant.ranks else None,
            self.steering if variant.steers else None,
            self._array(tokens, self._config.hidden_size, dtype=jnp.float32) if variant.takes_embeds else None,
        )

    def _steering(self, *slots: int) -> SteeringBank[Any]:
        vectors = self._array(*slots, self._config.num_layers + 1, self._config.hidden_size, dtype=self._dtype)
        return SteeringBank(vectors, self._array(*slots, self._limits.context_length, dtype=bool))

    def _array(self, *shape: int, dtype: DTypeLike = jnp.int32) -> Any:
        """The type of an array with `shape` for each group."""
        return jax.ShapeDtypeStruct((self._layout.groups, *shape), dtype, sharding=self._layout.sharding("groups"))

    def _whole(self, *shape: int, dtype: DTypeLike = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.everywhere)

    def _tables(self, *slots: int) -> sampling.Tables[Any]:
        shape = (*slots, self._config.vocab_size)
        return sampling.Tables(self._array(*shape), self._array(*shape, dtype=jnp.float32))


def _shardings(types: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, types)
