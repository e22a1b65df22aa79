"""What a program is: a pure function of the device state, and all that compiling it for one size takes.

Each is declared beside its function. `catalogue.py` lists them.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax

from jaxserve.engine.limits import Limits
from jaxserve.engine.step.programs.state import PLAIN, DeviceState, Shapes, Variant
from jaxserve.jax_internals import keep_unused_arguments
from jaxserve.kernels.ops import Ops
from jaxserve.sharding.mesh import Layout

BY_GROUP, EVERYWHERE = "by group", "everywhere"
"""Where a result lies. What the host reads is everywhere, since it may have no device of some group."""


class TraceContext(NamedTuple):
    """What a program's function is traced for."""

    size: int
    """A bucket of tokens or of rows."""
    variant: Variant
    limits: Limits
    ops: Ops
    layout: Layout
    model: Any = None
    drafter: Any = None
    """Both as far as the program asks for weights."""


@dataclass(frozen=True, eq=False)
class Recycled:
    """A result that is written over an earlier run's, so that its address stays fixed.

    XLA updates every node of a CUDA graph whose addresses have moved, and any new array may move a step's scratch
    memory. That takes the host longer than a small step takes the GPU. A large step has the time.
    """

    types: Callable[[Shapes, int], Any]
    """For a size. None where it is too large to be worth keeping."""
    unread: int = 0
    """How many of the latest results the host may still want."""
    kept: Callable[[Any], Any] = lambda result: result
    """The part of a result that has those types."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    name: str
    function: Callable[..., tuple[DeviceState, Any]]
    """From a `TraceContext`, the state and the inputs to the new state and a result."""
    inputs: Callable[[Shapes, int, Variant], tuple[Any, ...]]
    """Their types."""
    sizes: Callable[[Shapes], Sequence[int]]
    """Those that `warmup` compiles. Empty for an engine that never runs it, or runs it only for a variant."""
    reads: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()
    """The parts of the state that it only reads, and those that it writes in place. It is given no others, since a
    dispatch costs about 1.6 µs for each array, used or not."""
    weights: Literal["all", "outer"] | None = None
    """`outer` leaves out the target's layers."""
    result: Any = BY_GROUP
    """Where it lies, or a tree of that."""
    recycles: Recycled | None = None
    overwrites_input: bool = False
    """Its result takes the memory of its first input, which was the latest of `recycles`."""
    rows_each: Callable[[Shapes], int] = lambda _: 1
    """The rows that it multiplies for each unit of its size."""
    pinned: bool = True
    """In deterministic mode it has a fixed order. A draft needs none, since the target checks its tokens."""

    def apply(
        self, shapes: Shapes, size: int, variant: Variant, weights: Sequence[Any], state: DeviceState, *inputs: Any
    ) -> tuple[DeviceState, Any]:
        """The program as a JAX function. `weights` are the flat ones that it asks for."""
        structure = {"all": shapes.structure, "outer": shapes.outer_structure, None: None}[self.weights]

        def run(weights: Sequence[Any], *arguments: Any) -> tuple[DeviceState, Any]:
            modules = () if structure is None else structure.unflatten(weights)
            context = TraceContext(size, variant, shapes.limits, shapes.ops, shapes.layout, *modules)
            return self.function(context, *arguments)

        declared = DeviceState(**{name: getattr(state, name) for name in (*self.reads, *self.updates)})
        new, result = (shapes.ops.pinned(run) if self.pinned else run)(weights, declared, *inputs)
        return self.with_updates(state, [getattr(new, name) for name in self.updates]), result

    def with_updates(self, state: DeviceState, updated: Sequence[Any]) -> DeviceState:
        return state._replace(**dict(zip(self.updates, updated, strict=True))) if updated else state

    def arguments(self, state: DeviceState, lent: Any, inputs: Sequence[Any], weights: Any) -> tuple[Any, ...]:
        """As the compiled program takes them. The first two are donated, and `lent` is the memory for its result."""
        updated = [getattr(state, name) for name in self.updates]
        return updated, lent, [getattr(state, name) for name in self.reads], tuple(inputs), weights

    def sized(self, shapes: Shapes, size: int, variant: Variant = PLAIN) -> "Sized":
        state = shapes.state._replace(adapters=shapes.adapters(variant.ranks)) if variant.ranks else shapes.state
        inputs, lent = self.inputs(shapes, size, variant), self.recycles and self.recycles.types(shapes, size)
        weights = {"all": shapes.weights, "outer": [shapes.weights[n] for n in shapes.outer], None: []}[self.weights]

        def flat(updated: Any, lent: Any, read: Any, inputs: Any, weights: Any) -> tuple[list[Any], Any]:
            given = DeviceState(**dict(zip((*self.updates, *self.reads), (*updated, *read), strict=True)))
            inputs = (lent, *inputs) if self.overwrites_input else inputs
            new, result = self.apply(shapes, size, variant, weights, given, *inputs)
            return [getattr(new, name) for name in self.updates], result

        flat.__name__ = self.name  # Profiles show it.
        arguments = self.arguments(state, lent, inputs[self.overwrites_input :], weights)
        places = {BY_GROUP: shapes.by_group, EVERYWHERE: shapes.everywhere}
        shardings = jax.tree.map(lambda like: like.sharding, arguments[0]), jax.tree.map(places.get, self.result)
        # An argument that is pruned as unused could not lend its memory.
        return Sized(keep_unused_arguments(flat) if self.updates or self.recycles else flat, arguments, shardings)


class Sized(NamedTuple):
    """A program for one size, ready to be compiled."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    shardings: Any

    def trace(self) -> jax.stages.Traced:
        return jax.jit(self.function, donate_argnums=(0, 1), out_shardings=self.shardings).trace(*self.arguments)


def on_each_group(function: Callable[..., Any], **options: Any) -> Callable[..., tuple[DeviceState, Any]]:
    """As a program's function: one of a single group's inputs, which needs no state."""

    def run(context: TraceContext, state: DeviceState, *inputs: Any) -> tuple[DeviceState, Any]:
        return state, context.layout.each_group(functools.partial(function, **options))(*inputs)

    return run


def set_slot(part: str) -> Callable[..., tuple[DeviceState, Any]]:
    """As a program's function: writes one slot of each group in a part of the state."""

    def in_one_group(tables: Any, slot: jax.Array, row: Any) -> Any:
        return jax.tree.map(lambda table, values: table.at[slot].set(values), tables, row)

    def run(context: TraceContext, state: DeviceState, slots: jax.Array, row: Any) -> tuple[DeviceState, None]:
        return state._replace(**{part: context.layout.each_group(in_one_group)(getattr(state, part), slots, row)}), None

    return run


def token_buckets(shapes: Shapes) -> list[int]:
    """The largest first, since those are the slowest to compile."""
    return shapes.limits.token_buckets[::-1]


def row_buckets(shapes: Shapes) -> list[int]:
    return shapes.limits.row_buckets
