"""Rotary position embeddings and the ways that checkpoints stretch them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxserve.kernels.store import Rotation
from jaxserve.models.config import LARGEST, SMALLEST, Settings
from jaxserve.models.layers.context import Context

MOST_DIMENSIONS = 4096
_MOST_POSITIONS = 2**31 - 1


@dataclass(frozen=True)
class Rope:
    """How far each pair of a head's dimensions turns at each position."""

    frequencies: tuple[float, ...]
    max_length: int
    """The longest context that the checkpoint declares, scaling included."""
    amplitude: float = 1.0
    dynamic: tuple[int, float] | None = None
    """For dynamic NTK: the length beyond which the base grows, and the factor."""
    recomputes_at: int | None = None
    """For longrope: the last length that uses `frequencies`. Past it, all of a sequence uses `long_frequencies`, so
    the keys cached so far have to be computed again."""
    long_frequencies: tuple[float, ...] = ()
    score_gain: float = 1.0
    """What DeepSeek's YaRN multiplies the attention scores by. Other families do not apply it."""
    interleaved: bool = False
    """Pairs are neighbours, and not half a head apart."""
    position_axes: tuple[int, ...] = ()
    """For rope positions that have several axes: the one that each frequency turns by."""

    @classmethod
    def from_config(cls, config: Settings, head_dim: int) -> "Rope":
        """Reads either spelling: `rope_theta` with `rope_scaling`, or transformers 5's `rope_parameters`."""
        rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        outer = config.section("rope_parameters")
        max_length = config.integer("max_position_embeddings", 2048)
        rope = rope.with_defaults(
            rope_type=rope.get("type", "default"),
            rope_theta=outer.number("rope_theta", config.number("rope_theta", 10_000.0)),
            partial_rotary_factor=outer.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0)),
            original_max_position_embeddings=config.integer("original_max_position_embeddings", max_length),
        )
        share = rope.number("partial_rotary_factor")
        dim = head_dim if rope.get("rope_type") == "proportional" and share <= 1 else int(head_dim * share)
        if dim % 2 or not 0 < dim <= min(head_dim, MOST_DIMENSIONS):
            raise rope.refuse(
                "partial_rotary_factor",
                f"a share of the head's {head_dim} dimensions (head_dim, qk_rope_head_dim, or else hidden_size / "
                f"num_attention_heads) that leaves an even number, up to {MOST_DIMENSIONS}",
            )
        if rope.number("rope_theta") <= 1:
            raise rope.refuse("rope_theta", "above 1")
        plain = cls(tuple((rope.number("rope_theta") ** (-np.arange(0, dim, 2) / dim)).tolist()), max_length)
        if "divisors" in rope:  # How a GGUF file gives Llama 3's scaling.
            plain = replace(plain, frequencies=_divided(plain, rope, "divisors"))
        scaled = _SCALINGS[rope.choice("rope_type", _SCALINGS)](plain, rope)
        return replace(scaled, max_length=min(scaled.max_length, _MOST_POSITIONS))

    def regime(self, prompt_length: int) -> int:
        """Requests may share cached keys only if their prompts have the same regime."""
        if self.recomputes_at is not None:
            return int(prompt_length > self.recomputes_at)
        return prompt_length if self.dynamic and prompt_length > self.dynamic[0] else 0

    def rotation(self, ctx: Context) -> Rotation:
        angles = self._angles(ctx)
        return Rotation(jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude)

    def _angles(self, ctx: Context) -> Float[Array, "batch tokens half"]:
        frequencies = jnp.asarray(self.frequencies, jnp.float32)
        if self.recomputes_at is not None:
            long = jnp.asarray(self.long_frequencies, jnp.float32)
            frequencies = jnp.where(ctx.rope_lengths[..., None] > self.recomputes_at, long, frequencies)
        if self.dynamic:
            limit, factor = self.dynamic
            half = len(self.frequencies)
            stretch = 1 + factor * jnp.maximum(ctx.rope_lengths - limit, 0).astype(jnp.float32) / limit
            frequencies = frequencies * stretch[..., None] ** (-np.arange(half, dtype=np.float32) / max(half - 1, 1))
        return self._positions(ctx).astype(jnp.float32) * frequencies

    def _positions(self, ctx: Context) -> Int[Array, "batch tokens #half"]:
        positions = ctx.positions if ctx.rope_positions is None else ctx.rope_positions
        return positions[..., None] if positions.ndim == 2 else positions[..., np.array(self.position_axes)]


def _slowed(rope: Rope, share: np.ndarray | float, factor: float, **changes: float) -> Rope:
    """Divides the given share of each frequency by `factor`."""
    frequencies = np.array(rope.frequencies) * (1 - share + share / factor)
    return replace(rope, frequencies=tuple(frequencies.tolist()), **changes)  # type: ignore[arg-type]


def _linear(rope: Rope, settings: Settings) -> Rope:
    return _slowed(rope, 1.0, settings.number("factor"))


def _proportional(rope: Rope, settings: Settings) -> Rope:
    """The whole head is paired, but only a share of the pairs turn."""
    half = len(rope.frequencies)
    turning = np.arange(half) < int(settings.number("partial_rotary_factor") * half)
    return replace(rope, frequencies=tuple((turning * rope.frequencies / settings.number("factor", 1.0)).tolist()))


def _dynamic(rope: Rope, settings: Settings) -> Rope:
    factor = settings.number("factor")
    return replace(rope, dynamic=(rope.max_length, factor), max_length=int(rope.max_length * max(factor, 1)))


def _llama3(rope: Rope, settings: Settings) -> Rope:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high < low:
        raise settings.refuse("high_freq_factor", "at least low_freq_factor")
    turns = settings.integer("original_max_position_embeddings") * np.array(rope.frequencies) / (2 * math.pi)
    return _slowed(rope, 1 - np.clip((turns - low) / max(high - low, 1e-9), 0, 1), settings.number("factor"))


def _magnitude(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _yarn(rope: Rope, settings: Settings) -> Rope:
    original = settings.integer("original_max_position_embeddings")
    factor = settings.number("factor", rope.max_length / original)
    half = len(rope.frequencies)

    def index_with(turns: float) -> float:
        """The frequency index that makes this many turns in the original context."""
        return half * math.log(original / (2 * math.pi * turns)) / math.log(settings.number("rope_theta"))

    low, high = index_with(settings.number("beta_fast", 32)), index_with(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * half - 1)
    share = np.clip((np.arange(half) - low) / ((high - low) or 0.001), 0, 1)

    mscale, all_dim = (settings.number(key, 0, allow_zero=True) for key in ("mscale", "mscale_all_dim"))
    rope = replace(rope, score_gain=_magnitude(factor, all_dim) ** 2)
    if not (mscale and all_dim):
        mscale, all_dim = 1, 0
    amplitude = settings.number("attention_factor", _magnitude(factor, mscale) / _magnitude(factor, all_dim))
    return _slowed(rope, share, factor, amplitude=amplitude, max_length=max(rope.max_length, int(original * factor)))


def _divided(rope: Rope, settings: Settings, key: str) -> tuple[float, ...]:
    factors, count = settings.get(key), len(rope.frequencies)
    numbers = isinstance(factors, list) and all(
        type(each) in (int, float) and SMALLEST <= each <= LARGEST for each in factors
    )
    if not numbers or len(factors) != count:
        raise settings.refuse(key, f"a list of {count} positive numbers, one for each rotated pair")
    return tuple(np.divide(rope.frequencies, factors).tolist())


def _longrope(rope: Rope, settings: Settings) -> Rope:
    settings.expect(short_mscale=None, long_mscale=None)
    original = settings.integer("original_max_position_embeddings", minimum=2)
    stretch = max(settings.number("factor", rope.max_length / original), 1)
    return replace(
        rope,
        frequencies=_divided(rope, settings, "short_factor"),
        long_frequencies=_divided(rope, settings, "long_factor"),
        recomputes_at=original,
        amplitude=settings.number("attention_factor", math.sqrt(1 + math.log(stretch, original))),
    )


_SCALINGS: dict[str, Callable[[Rope, Settings], Rope]] = {
    "default": lambda rope, _: rope,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
