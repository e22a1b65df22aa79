"""The engine's sizes, worked out from the options, the model's shapes and free memory before any weight is loaded."""

import logging
import math
from collections import Counter
from dataclasses import dataclass

from jaxserve.engine.options import EngineOptions
from jaxserve.engine.pages import PoolKind, window_pages
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.params import weight_bytes
from jaxserve.sharding.devices import Memory, gigabytes

logger = logging.getLogger(__name__)

DEFAULT_FRACTION = 0.85
CPU_CACHE_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Limits:
    page_size: int
    kinds: tuple[PoolKind, ...]
    total_tokens: int
    """What the cache holds, over all requests."""
    context_length: int
    """The most tokens in a request: the declared context, cut to what the cache holds."""
    max_running: int
    chunk: int

    @property
    def table_width(self) -> int:
        return -(-self.context_length // self.page_size)

    @property
    def token_buckets(self) -> list[int]:
        """The sizes that a step is padded to. Above 64, padding is at most a third."""
        return _up_to(max(self.chunk, self.max_running), [1, 8, 16, 32, *(n << k for k in range(26) for n in (64, 96))])

    @property
    def row_buckets(self) -> list[int]:
        """The sizes that a step's sampled rows are padded to. The largest is also the block for prompt logprobs."""
        return _up_to(max(self.max_running, 32), [1, 8, *(32 << k for k in range(26))])


def _up_to(largest: int, sizes: list[int]) -> list[int]:
    return [size for size in sizes if size < largest] + [largest]


def gpu_share(options: EngineOptions) -> float:
    """The part of a GPU to ask JAX for: weights and cache, plus room for a step. CUDA itself needs the rest."""
    return round(min((options.mem_fraction_static or DEFAULT_FRACTION) + 0.08, 0.96), 3)


def plan_limits(model: Decoder, options: EngineOptions, memory: Memory, on_cpu: bool) -> Limits:
    declared = model.config.rope.max_length
    context = options.context_length or declared
    if context > declared:
        raise InvalidArgumentError(
            f"context_length is {context}, but the model declares {declared} positions. Lower it, or raise "
            "max_position_embeddings with json_model_override_args."
        )
    page_size = options.page_size or (16 if on_cpu else 64)
    max_running = options.max_running_requests or (64 if on_cpu else 256)
    chunk = options.chunked_prefill_size or (512 if on_cpu else 8192)

    page_bytes: Counter[int | None] = Counter()
    for spec in model.cache_specs:
        page_bytes[spec.window] += page_size * math.prod(spec.shape) * model.dtype.itemsize

    def kinds_with(pages: int) -> tuple[PoolKind, ...]:
        """A window pool stops growing once every request has its window and two steps have their chunks."""
        return tuple(
            PoolKind(pages)
            if window is None
            else PoolKind(
                min(pages, max_running * window_pages(window, 1, page_size) + 2 * -(-chunk // page_size)), window
            )
            for window in page_bytes
        )

    def size_of(pages: int) -> int:
        return sum((kind.pages + 1) * page_bytes[kind.window] for kind in kinds_with(pages))

    budget = _cache_budget(model, options, memory, on_cpu, _step_bytes(model, max(chunk, max_running), max_running))
    fitting = 0
    for bit in reversed(range((2**31 // page_size).bit_length() - 1)):  # Token addresses are 32-bit.
        fitting += 1 << bit if size_of(fitting + (1 << bit)) <= budget else 0
    if not fitting:
        raise CheckpointError(
            f"The weights take {gigabytes(weight_bytes(model))} of the {gigabytes(memory.free)} free, which leaves no "
            "room for a cache and a step. Raise mem_fraction_static, lower chunked_prefill_size, max_running_requests "
            "or page_size, or use a smaller model."
        )

    if options.max_total_tokens is None:
        # Free memory wobbles from run to run. Rounding keeps the pools' shapes, and so the compiled programs, the same.
        grain = 1 << max(fitting.bit_length() - 6, 0)
        pages = min(fitting // grain * grain, max_running * -(-context // page_size))
    elif (pages := -(-options.max_total_tokens // page_size)) > fitting:
        raise InvalidArgumentError(
            f"max_total_tokens is {options.max_total_tokens}, which takes {gigabytes(size_of(pages))}, but only "
            f"{fitting * page_size} tokens fit. Lower it, or raise mem_fraction_static."
        )
    total = pages * page_size
    if total < context:
        logger.log(
            logging.WARNING if options.max_total_tokens is None else logging.INFO,
            "The cache holds %d tokens (%s), so the context is cut from %d to that. Raise max_total_tokens for more.",
            *(total, gigabytes(size_of(pages)), context),
        )
    return Limits(page_size, kinds_with(pages), total, min(context, total), max_running, min(chunk, total))


def _cache_budget(model: Decoder, options: EngineOptions, memory: Memory, on_cpu: bool, step_bytes: int) -> float:
    weights = weight_bytes(model)
    most = memory.free - weights - step_bytes
    if (fraction := options.mem_fraction_static) is None:
        if options.max_total_tokens is not None:
            return most
        return min(most, CPU_CACHE_BYTES if on_cpu else DEFAULT_FRACTION * memory.total - weights)
    if fraction * memory.total - weights > most:
        remedy = "" if on_cpu else ", or set XLA_PYTHON_CLIENT_MEM_FRACTION higher before JAX first uses the device"
        raise InvalidArgumentError(
            f"mem_fraction_static={fraction} asks for {gigabytes(fraction * memory.total)}, but JAX has "
            f"{gigabytes(memory.free)} free and a step needs {gigabytes(step_bytes)} of that. Lower it{remedy}."
        )
    return fraction * memory.total - weights


def _step_bytes(model: Decoder, tokens: int, rows: int) -> int:
    """A generous estimate of a step's activations, its copies of the logits, and the penalty tables."""
    activations = 2 * tokens * model.values_per_token * model.dtype.itemsize
    return activations + 10 * max(rows, 32) * model.config.vocab_size * 4
