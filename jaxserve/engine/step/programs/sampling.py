"""The head of a step: penalties, masks, filters, the draw and logprobs, as functions of one group's rows.

Each is its own small program, and the host queues only those that some row needs. Sampling values are data, so no
value causes a compilation; and nothing branches on data, which on a GPU would make the host wait for the device.
"""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxserve.api.sampling_params import SamplingParams
from jaxserve.engine.step.programs.program import (
    BY_GROUP,
    EVERYWHERE,
    Program,
    Recycled,
    TraceContext,
    on_each_group,
    row_buckets,
    set_slot,
)
from jaxserve.engine.step.programs.state import DeviceState, Drafts, PenaltyTables, Shapes

NOT_FINITE = -1
"""Drawn for a row whose logits hold NaN or infinity."""
MAX_TOP_LOGPROBS = 128
"""They are always computed at this width and cut on the host, so that no request's number compiles anything."""
PICK_WIDTH = 64
"""Ids that `pick_logprobs` takes at once. A longer list takes several calls."""

_NO_MASS = 32.0
"""So far below the best logprob, a million tokens together hold less than float32 can add to 1."""
_IN_PROMPT, _IS_STOP, _GENERATED = 1, 2, 4  # Two flags and a count in one entry of `PenaltyTables.history`.

type Logits = Float[Array, "rows vocab"]


class Controls(NamedTuple):
    """A row's settings. The trunk supplies the first three, and `pack_settings` the rest."""

    slot: Array
    position: Array
    """Of the token being drawn."""
    decodes: Array
    """0 after a prompt's token, 1 after a sampled one, and one more for each draft after that."""
    seed_high: Array
    seed_low: Array
    sample: Array
    top_k: Array
    min_length: Array
    adjusts: Array
    sampled_logprobs: Array
    temperature: Array
    """0 is greedy."""
    top_p: Array
    min_p: Array
    frequency_penalty: Array
    presence_penalty: Array
    repetition_penalty: Array

    @classmethod
    def unpack(cls, packed: Int[Array, "max_rows width"], rows: int) -> "Controls":
        """Each field as a column `[rows, 1]`."""
        columns = jnp.split(packed[:rows], len(cls._fields), axis=1)
        floats = cls._fields.index("temperature")
        return cls(*columns[:floats], *(column.view(jnp.float32) for column in columns[floats:]))


CONTROLS_WIDTH = len(Controls._fields)
SETTINGS_WIDTH = CONTROLS_WIDTH - 3


def pack_settings(params: SamplingParams, seed: int, sample: int, prompt_length: int) -> np.ndarray:
    integers = (
        *divmod(seed % 2**64, 2**32),
        sample,
        params.top_k if params.top_k > 0 else 2**31 - 1,
        prompt_length + params.min_new_tokens,
        params.adjusts,
        params.logprobs_mode == "sampled",
    )
    floats = (
        0 if params.greedy else params.temperature,
        max(params.top_p, 1e-30),
        params.min_p,
        params.frequency_penalty,
        params.presence_penalty,
        params.repetition_penalty,
    )
    return np.concatenate((np.array(integers, np.uint32).view(np.int32), np.array(floats, np.float32).view(np.int32)))


def controls_type(shapes: Shapes) -> Any:
    return shapes.array(shapes.max_rows, CONTROLS_WIDTH)


def _logits_and_controls(shapes: Shapes, rows: int, _: object) -> tuple[Any, Any]:
    return shapes.logits(rows), controls_type(shapes)


def _logits(context: TraceContext, state: DeviceState, last_hidden: Array) -> tuple[DeviceState, Array]:
    return state, context.model.unembed(last_hidden[:, : context.size], norm=False)


RECYCLED_LOGITS = Recycled(lambda shapes, rows: shapes.logits(rows) if rows <= 32 else None)
LOGITS = Program(
    name="logits",
    function=_logits,
    inputs=lambda shapes, *_: (shapes.hidden(shapes.max_rows),),
    sizes=row_buckets,
    weights="outer",
    recycles=RECYCLED_LOGITS,
)


def penalty_row(
    params: SamplingParams, tokens: list[int], prompt_length: int, stop_ids: Collection[int], vocab_size: int
) -> PenaltyTables[np.ndarray]:
    history = (
        np.bincount(np.array(tokens[prompt_length:], np.int64), minlength=vocab_size).astype(np.int32) * _GENERATED
    )
    history[[token for token in tokens[:prompt_length] if token < vocab_size]] |= _IN_PROMPT  # Not an image's.
    history[list(stop_ids)] |= _IS_STOP
    bias = np.zeros(vocab_size, np.float32)
    for token, amount in (params.logit_bias or {}).items():
        bias[token] = amount
    return PenaltyTables(history, bias)


def adjust(
    tables: PenaltyTables[Array], logits: Logits, packed: Array, last_tokens: Array, drafts: Drafts | None
) -> tuple[PenaltyTables[Array], Logits]:
    """Counts each decode row's newest tokens, then applies the penalties, the bias and `min_new_tokens`."""
    c = Controls.unpack(packed, len(logits))
    slots = c.slot[:, 0]
    newest = last_tokens[c.slot] if drafts is None else jnp.hstack((last_tokens[c.slot], drafts.accepted[slots]))
    history = tables.history.at[c.slot, newest].add(((c.decodes == 1) & (newest >= 0)) * _GENERATED)
    entry = history[slots]
    if drafts is not None:  # The drafts before a row count for that row alone, until they are accepted.
        before = jnp.arange(drafts.proposed.shape[1]) < c.decodes - 1
        entry = entry.at[jnp.arange(len(entry))[:, None], drafts.proposed[slots]].add(before * _GENERATED)
    count = entry // _GENERATED
    repeated = (count > 0) | (entry & _IN_PROMPT > 0)
    x = jnp.where(repeated, jnp.where(logits > 0, logits / c.repetition_penalty, logits * c.repetition_penalty), logits)
    x += tables.bias[slots] - c.frequency_penalty * count - jnp.where(count > 0, c.presence_penalty, 0)
    x += jnp.where((entry & _IS_STOP > 0) & (c.position < c.min_length), -jnp.inf, 0)  # Added, so that NaN stays NaN.
    return PenaltyTables(history, tables.bias), jnp.where(c.adjusts > 0, x, logits)


def _adjust(context: TraceContext, state: DeviceState, logits: Array, controls: Array) -> tuple[DeviceState, Array]:
    each_group = context.layout.each_group(adjust)
    penalties, logits = each_group(state.penalties, logits, controls, state.last_tokens, state.drafts)
    return state._replace(penalties=penalties), logits


ADJUST = Program(
    name="adjust",
    function=_adjust,
    inputs=_logits_and_controls,
    sizes=row_buckets,
    reads=("last_tokens", "drafts"),
    updates=("penalties",),
)
SET_PENALTIES = Program(
    name="set_penalties",
    function=set_slot("penalties"),
    inputs=lambda shapes, *_: (shapes.array(), shapes.penalties()),
    sizes=lambda _: (1,),
    updates=("penalties",),
)


def mask(logits: Logits, allowed: Int[Array, "rows words"]) -> Logits:
    """`allowed` has a bit for each token, lowest first."""
    bits = (allowed[:, :, None] >> jnp.arange(32) & 1).reshape(len(logits), -1)
    return logits + jnp.where(bits[:, : logits.shape[1]] > 0, 0, -jnp.inf)


MASK = Program(
    name="mask",
    function=on_each_group(mask),
    inputs=lambda shapes, rows, _: (shapes.logits(rows), shapes.array(rows, -(-shapes.config.vocab_size // 32))),
    sizes=row_buckets,
)


def _tempered(logits: Logits, c: Controls) -> Logits:
    """Log-probabilities up to a constant, with the best at 0."""
    return (logits - logits.max(-1, keepdims=True)) / jnp.where(c.temperature > 0, c.temperature, 1)


def truncate(logits: Logits, packed: Array, counts: bool = True) -> Logits:
    """Keeps the tokens that top-k, top-p and min-p would each keep. Tokens that tie at the edge all stay.

    A sort would cost 15 times the draw. Instead this searches, two bits a pass, for the largest gap to the best token
    such that the tokens within a smaller gap are fewer than k and hold less than p. Without `counts`, no row may have a
    top-k, and the search is shorter.
    """
    c = Controls.unpack(packed, len(logits))
    gap = jnp.abs(_tempered(logits, c))
    mass = jnp.where(c.top_p < 1, c.top_p * jnp.exp(-gap).sum(-1, keepdims=True), jnp.inf)
    cut = _past_count_or_mass(gap, c.top_k, mass) if counts else _past_mass(gap, mass)
    return logits + jnp.where(cut | (gap > -jnp.log(c.min_p)), -jnp.inf, 0)


TRUNCATE, TRUNCATE_BY_MASS = (
    Program(name=name, function=on_each_group(truncate, counts=counts), inputs=_logits_and_controls, sizes=row_buckets)
    for name, counts in (("truncate", True), ("truncate_by_mass", False))
)


def _past_count_or_mass(gap: Logits, count: Array, mass: Array) -> Array:
    bits = gap.view(jnp.uint32)  # Floats that are not negative are ordered as their bits are.

    def refine(done: Array, edge: Array) -> Array:
        unit = jnp.uint32(1) << jnp.maximum(29 - 2 * done, 0).astype(jnp.uint32)
        weights = jnp.exp(-bits.view(jnp.float32))
        best = edge
        for digit in (1, 2, 3):
            inside = bits < edge + digit * unit
            short = jnp.where(inside, weights, 0).sum(-1, keepdims=True) < mass
            best = jnp.where(short & (inside.sum(-1, keepdims=True) < count), edge + digit * unit, best)
        return best

    return bits > jax.lax.fori_loop(0, 16, refine, jnp.zeros((len(gap), 1), jnp.uint32))


def _past_mass(gap: Logits, mass: Array) -> Array:
    """Searches 2**24 equal steps of the gaps that hold any mass. Closer ones tie, as two logits of 32 would."""
    span = jnp.where(gap < _NO_MASS, gap, 0).max(-1, keepdims=True)

    def refine(_: Array, search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, high, unit = search
        low, weights = start, jnp.exp(-gap)
        for digit in (1, 2, 3):
            edge = start + digit * unit
            short = jnp.where(gap < edge, weights, 0).sum(-1, keepdims=True) < mass
            low, high = jnp.where(short, edge, low), jnp.where(short, high, jnp.minimum(edge, high))
        return low, high, unit / 4

    _, high, _ = jax.lax.fori_loop(0, 12, refine, (jnp.zeros_like(span), span, span / 4))
    return (gap > high) & (mass < jnp.inf)


def draw(last_tokens: Array, logits: Logits, packed: Array, *, random: bool) -> tuple[Array, Int[Array, " rows"]]:
    """Each row's next token, also stored in its slot. Without `random`, every row must be greedy."""
    c = Controls.unpack(packed, len(logits))
    tokens = _best(logits, c, _noise(c, logits.shape[1]) if random else None)
    sound = jnp.isfinite(jnp.take_along_axis(logits, tokens[:, None], 1)[:, 0])
    return last_tokens.at[c.slot[:, 0]].set(tokens), jnp.where(sound, tokens, NOT_FINITE)


def _draw(context: TraceContext, state: DeviceState, *inputs: Array, random: bool) -> tuple[DeviceState, Array]:
    last_tokens, tokens = context.layout.each_group(functools.partial(draw, random=random))(state.last_tokens, *inputs)
    return state._replace(last_tokens=last_tokens), tokens


RECYCLED_TOKENS = Recycled(lambda shapes, rows: shapes.whole(shapes.layout.groups, rows), unread=1)
DRAW, DRAW_GREEDY = (
    Program(
        name=name,
        function=functools.partial(_draw, random=random),
        inputs=_logits_and_controls,
        sizes=row_buckets,
        updates=("last_tokens",),
        result=EVERYWHERE,
        recycles=RECYCLED_TOKENS,
    )
    for name, random in (("draw", True), ("draw_greedy", False))
)


def guess(logits: Logits, ids: Int[Array, "rows some"], packed: Array, vocab_size: int) -> Int[Array, " rows"]:
    """A draft for `draw`, from logits for some of the tokens. With the draw's own noise, the two agree most often."""
    c = Controls.unpack(packed, len(logits))
    best = _best(logits, c, jnp.take_along_axis(_noise(c, vocab_size), ids, 1))
    return jnp.take_along_axis(ids, best[:, None], 1)[:, 0]


def _best(logits: Logits, c: Controls, noise: Logits | None) -> Int[Array, " rows"]:
    """In one pass over the logits. NaN and infinity rank first, so the chosen logit shows whether the row is sound."""
    scores = logits if noise is None else jnp.where(c.temperature > 0, logits / c.temperature + noise, logits)
    scores = jnp.where(logits < jnp.inf, jnp.minimum(scores, jnp.finfo(jnp.float32).max), jnp.inf)
    return jnp.argmax(scores, axis=-1).astype(jnp.int32)


def _noise(c: Controls, size: int) -> Logits:
    def of_row(seed: Array, sample: Array, position: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(jax.random.fold_in(key, sample), position), (size,), jnp.float32)

    return jax.vmap(of_row)(jnp.hstack((c.seed_high, c.seed_low)).view(jnp.uint32), c.sample[:, 0], c.position[:, 0])


def normalize(raw: Logits, final: Logits, packed: Array, tokens: Array) -> tuple[Logits, Float[Array, " rows"]]:
    """All logprobs in each row's mode, and those of `tokens`. A greedy row's sampled distribution is its one token."""
    c = Controls.unpack(packed, len(raw))
    certain = jnp.where(jnp.arange(raw.shape[1]) == tokens[:, None], 0, -jnp.inf)
    sampled = jnp.where(c.temperature > 0, _tempered(final, c), certain)
    logprobs = jax.nn.log_softmax(jnp.where(c.sampled_logprobs > 0, sampled, raw))
    return logprobs, jnp.take_along_axis(logprobs, tokens[:, None], 1)[:, 0]


def top_logprobs(logprobs: Logits) -> tuple[Array, Array]:
    values, ids = jax.lax.top_k(logprobs, min(MAX_TOP_LOGPROBS, logprobs.shape[1]))
    return values, ids


def pick_logprobs(logprobs: Logits, ids: Int[Array, "rows width"]) -> Array:
    return jnp.take_along_axis(logprobs, ids, 1)


NORMALIZE = Program(
    name="normalize",
    function=on_each_group(normalize),
    inputs=lambda shapes, rows, _: (
        *[shapes.logits(rows)] * 2,
        controls_type(shapes),
        RECYCLED_TOKENS.types(shapes, rows),
    ),
    sizes=row_buckets,
    result=(BY_GROUP, EVERYWHERE),
)
TOP_LOGPROBS = Program(
    name="top_logprobs",
    function=on_each_group(top_logprobs),
    inputs=lambda shapes, rows, _: (shapes.logits(rows),),
    sizes=row_buckets,
    result=EVERYWHERE,
)
PICK_LOGPROBS = Program(
    name="pick_logprobs",
    function=on_each_group(pick_logprobs),
    inputs=lambda shapes, rows, _: (shapes.logits(rows), shapes.array(rows, PICK_WIDTH)),
    sizes=row_buckets,
    result=EVERYWHERE,
)
