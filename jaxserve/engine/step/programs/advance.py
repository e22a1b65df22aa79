"""A step, as a function of the device state: it drafts, runs the trunk, and draws each row's next token.

It touches nothing else, and no branch depends on data. So `run` may queue compiled programs one by one, as the runner's
does, or call their functions, which makes the whole step one JAX function that a `loop` repeats on the device.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxserve.engine.adapters import Loaded
from jaxserve.engine.hooks import LoadedHooks
from jaxserve.engine.step.programs import drafting, sampling, trunk
from jaxserve.engine.step.programs.program import EVERYWHERE, Program, Recycled, TraceContext
from jaxserve.engine.step.programs.state import PLAIN, DeviceState, Shapes, Variant
from jaxserve.engine.step.programs.variants import HOOK_LOGITS, OWN_LOGITS, VariantArrays
from jaxserve.models.layers.decoder import HEAD


class Run(Protocol):
    def __call__(
        self, program: Program, size: int, state: DeviceState, *inputs: Any, variant: Variant = PLAIN
    ) -> tuple[DeviceState, Any]: ...


class Switches(TypedDict):
    """Which programs a step takes. A flag is set if some row needs that program."""

    tokens: int
    rows: int
    """The buckets of the trunk and of the head."""
    adjusts: bool
    masks: bool
    filters: bool
    top_k: bool
    greedy: bool
    """Set only if every row is."""


class Rounds(NamedTuple):
    """What a loop drafts in each of its steps, in an engine with a drafter."""

    depth: int
    rows: int
    """The bucket of the requests, unless the depth is 0."""


class Drawn(NamedTuple):
    tokens: Array
    raw_logits: Array
    final_logits: Array
    """After penalties, masks and filters."""
    trunk: trunk.TrunkOutput


type LogitHook = tuple[Loaded | LoadedHooks, Any]
"""An adapter that has its own head, or a set of hooks that has one for the logits; and 1 in the rows that it is for."""


def logits_of(
    run: Run, state: DeviceState, rows: int, hidden: Array, hooks: Sequence[LogitHook]
) -> tuple[DeviceState, Array]:
    state, logits = run(sampling.LOGITS, rows, state, hidden)
    for loaded, own in hooks:
        if isinstance(loaded, Loaded):
            state, logits = run(OWN_LOGITS, rows, state, logits, own, hidden, loaded.own[HEAD])
        else:
            variant = Variant(hooks=(loaded.code,))
            state, (logits, _) = run(HOOK_LOGITS, rows, state, logits, own, loaded.arrays, variant=variant)
    return state, logits


def advance(
    run: Run,
    state: DeviceState,
    switches: Switches,
    upload: Array,
    *,
    drafting_rows: Array | None = None,
    depth: int = 0,
    variant: Variant = PLAIN,
    variant_arrays: VariantArrays | None = None,
    masks: Callable[[Array | None], Array] | None = None,
    logit_hooks: Sequence[LogitHook] = (),
) -> tuple[DeviceState, Drawn]:
    """A grammar's masks depend on the token before, so `masks` is called once the trunk is queued, with any drafts."""
    tokens, rows, proposed = switches["tokens"], switches["rows"], None
    if drafting_rows is not None:
        state, proposed = run(drafting.PROPOSE[depth], drafting_rows.shape[1], state, drafting_rows)
    state, output = run(trunk.TRUNK, tokens, state, upload, variant_arrays, variant=variant)

    state, raw = logits_of(run, state, rows, output.last_hidden, logit_hooks)
    final, controls = raw, output.controls
    if switches["adjusts"]:
        state, final = run(sampling.ADJUST, rows, state, final, controls)
    if switches["masks"] and masks is not None:
        state, final = run(sampling.MASK, rows, state, final, masks(proposed))
    if switches["filters"]:
        state, final = run(
            sampling.TRUNCATE if switches["top_k"] else sampling.TRUNCATE_BY_MASS, rows, state, final, controls
        )
    state, drawn = run(sampling.DRAW_GREEDY if switches["greedy"] else sampling.DRAW, rows, state, final, controls)

    if output.for_drafter is not None:
        state, drawn = run(drafting.ACCEPT, rows, state, drawn, controls)
        state, _ = run(drafting.REMEMBER, tokens, state, output.for_drafter)
    return state, Drawn(drawn, raw, final, output)


def loop(switches: Switches, steps: int, rounds: Rounds | None, *, scores: bool) -> Program:
    """So many decode steps in one dispatch, for the bucket `switches["tokens"]`. Every row has `rounds.depth` drafts.

    Its results have a request's values side by side, step after step: the tokens and, with `scores`, their logprobs.
    The number of steps is fixed, since XLA would ask the host about any other condition in every turn.
    """
    return _loop(tuple((name, switches[name]) for name in Switches.__annotations__), steps, rounds, scores)  # type: ignore[literal-required]


@functools.cache
def _loop(settings: tuple[tuple[str, int], ...], steps: int, rounds: Rounds | None, scores: bool) -> Program:
    switches: Any = dict(settings)
    rows, updates = switches["rows"], (*trunk.TRUNK.updates, "last_tokens", *["penalties"] * switches["adjusts"])
    updates += () if rounds is None else ("drafts", *drafting.REMEMBER.updates)
    depth, drafting_rows = rounds or (0, 0)
    requests = rows // (1 + depth)

    def function(context: TraceContext, state: DeviceState, upload: Array, own: Any) -> tuple[DeviceState, Any]:
        def run(program: Program, size: int, state: DeviceState, *inputs: Any, variant: Variant = PLAIN) -> Any:
            return program.function(context._replace(size=size), state, *inputs)

        def one_step(parts: dict[str, Any], _: None) -> tuple[dict[str, Any], list[Array]]:
            new, drawn = advance(run, state._replace(**parts), switches, upload, drafting_rows=own, depth=depth)
            tokens, raw, final, output = drawn
            chosen = [run(sampling.NORMALIZE, rows, new, raw, final, output.controls, tokens)[1][1]] if scores else []
            return {name: getattr(new, name) for name in updates}, [tokens, *chosen]

        def by_request(values: Array) -> Array:
            values = values[..., : requests * (1 + depth)].reshape(steps, -1, requests, 1 + depth)
            return jnp.moveaxis(values, 0, 2).reshape(values.shape[1], -1)

        parts, results = jax.lax.scan(one_step, {name: getattr(state, name) for name in updates}, length=steps)
        return state._replace(**parts), list(map(by_request, results))

    def input_types(shapes: Shapes, tokens: int, variant: Variant) -> tuple[Any, Any]:
        own = drafting.PROPOSE[depth].inputs(shapes, drafting_rows, variant)[0] if depth else None
        return trunk.TRUNK.inputs(shapes, tokens, variant)[0], own

    def result_types(shapes: Shapes, _: int) -> list[Any]:
        dtypes = (jnp.int32, jnp.float32)[: 1 + scores]
        return [shapes.whole(shapes.layout.groups, requests * steps * (1 + depth), dtype=dtype) for dtype in dtypes]

    flags = [name for name, value in settings if value is True] + ["scores"] * scores
    return Program(
        name="_".join((f"loop_{steps}x{rows}", *flags, *[f"depth{depth}"] * bool(depth))),
        function=function,
        inputs=input_types,
        sizes=lambda _: (),
        reads=("images",),
        updates=updates,
        weights="all",
        result=EVERYWHERE,
        recycles=Recycled(result_types, unread=1),
    )
