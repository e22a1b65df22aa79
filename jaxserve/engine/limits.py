"""The engine's sizes, worked out from the options, the model's shapes and free memory before any weight is loaded."""

from collections.abc import Iterable
from dataclasses import dataclass

from jaxserve.api import checks
from jaxserve.api.options import EngineOptions
from jaxserve.engine.scheduling.pages import PoolKind, window_pages
from jaxserve.engine.speculation.drafter import Drafter
from jaxserve.errors import CheckpointError, InvalidArgumentError, gigabytes
from jaxserve.images.prompts import ImageShapes
from jaxserve.models.layers.contracts import paged_specs, state_specs
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.splitting import weight_bytes_each, weights_need
from jaxserve.sharding.devices import DeviceMemory
from jaxserve.sharding.mesh import Layout

DEFAULT_FRACTION = 0.85
IMAGES_KEPT = 128
"""If each has up to 256 tokens."""
CPU_CACHE_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Limits:
    """Of one data-parallel group."""

    page_size: int
    kinds: tuple[PoolKind, ...]
    total_tokens: int
    """What the cache holds, over all requests."""
    context_length: int
    """The most tokens in a request: the declared context, cut to what the cache holds."""
    max_running: int
    chunk: int
    images: ImageShapes | None = None
    image_rows: int = 0
    """Tokens of encoded images that the device keeps, for all groups."""
    drafts: int = 0
    """Of one request in one round."""
    max_drafting: int = 0
    """With more requests running, none drafts."""
    lora_slots: int = 1
    """For all groups."""
    snapshots: int | None = None
    """Recurrent states in the prefix cache. None for a model without recurrent layers."""
    offloads: bool = False
    """Evicted pages go to the host."""
    step_drafts: int = 0
    """Of all requests in one round."""
    copies_drafts: bool = False
    """A request drafts only while its text repeats itself."""

    @property
    def states(self) -> int:
        """With the spare one."""
        return 0 if self.snapshots is None else 1 + self.max_running + self.snapshots

    @property
    def sampled_rows(self) -> int:
        return self.max_running + self.step_drafts

    @property
    def least_step(self) -> int:
        """With room for so many tokens in a step, every running request can go on."""
        return self.sampled_rows + _uncut_tokens(self.images)

    @property
    def step_tokens(self) -> int:
        return max(self.chunk, self.least_step)

    @property
    def table_width(self) -> int:
        return -(-self.context_length // self.page_size)

    @property
    def token_buckets(self) -> list[int]:
        """The sizes that a step is padded to. Above 64, padding is at most a third.

        They are closest where a decode step's rows begin to cost time, since its products no longer wait for memory.
        """
        small = [1, 1 + self.drafts, 8, 16, *range(32, 256, 32)]
        return _up_to(self.step_tokens, [*small, *(n << k for k in range(24) for n in (256, 384))])

    @property
    def row_buckets(self) -> list[int]:
        """The sizes that a step's sampled rows are padded to. The largest is also the block for prompt logprobs."""
        return _up_to(
            max(self.sampled_rows, 32),
            [1, 1 + self.drafts, 8, 32, 64, *(n << k for k in range(24) for n in (128, 192))],
        )

    @property
    def drafting_buckets(self) -> list[int]:
        return _up_to(self.max_drafting, [1, *(8 << 2 * k for k in range(13))])

    @property
    def depths(self) -> list[int]:
        """The numbers of tokens that a round may draft. Each is a program."""
        return _up_to(self.drafts, [1, 2, 3, 5, 7, 15]) if self.drafts else []


def _uncut_tokens(images: ImageShapes | None) -> int:
    """The longest run that has to be in one step."""
    return images.most_tokens if images is not None and images.whole else 0


def _up_to(largest: int, sizes: list[int]) -> list[int]:
    return [*sorted({size for size in sizes if size < largest}), largest]


def gpu_share(options: EngineOptions) -> float:
    """The part of a GPU to ask JAX for: weights and cache, plus room for a step. CUDA itself needs the rest."""
    return round(min((options.mem_fraction_static or DEFAULT_FRACTION) + 0.08, 0.96), 3)


class NoRoomError(CheckpointError):
    """The weights leave no room for a cache and a step. The message lacks the model's name and the remedy."""


def plan_limits(
    model: Decoder, drafter: Drafter | None, layout: Layout, options: EngineOptions, memory: DeviceMemory, on_cpu: bool
) -> Limits:
    """`memory` is one device's, and the limits are one data-parallel group's."""
    declared, groups = model.config.rope.max_length, layout.groups
    context = options.context_length or declared
    if context > declared:
        raise InvalidArgumentError(
            f"context_length is {context}, but the model declares {declared} positions. Lower it, or raise "
            "max_position_embeddings with json_model_override_args."
        )
    page_size = options.page_size or (16 if on_cpu else 64)
    max_running = (options.max_running_requests or 0) // groups or (64 if on_cpu else 256)
    longest = min(context, -(-(options.max_total_tokens or context) // page_size) * page_size)
    images = None if model.vision is None else model.vision.shapes.within(longest)
    chunk = max((options.chunked_prefill_size or (512 if on_cpu else 8192)) // groups, _uncut_tokens(images), 1)

    drafts = 0 if drafter is None else drafter.most_drafts(options.speculative_num_steps)
    max_drafting = drafts and min(options.speculative_max_batch_size or max_running, max_running)
    step_drafts = max_drafting * drafts
    if options.speculative_max_batch_size is None:  # Each draft takes a row of logits, so a large batch has fewer.
        step_drafts = min(step_drafts, max(max_drafting, drafts * (4 if on_cpu else 32)))

    looks_back = 0 if drafter is None else drafter.looks_back

    def kinds_with(pages: int, windows_for: int) -> tuple[PoolKind, ...]:
        """A window pool stops growing once so many requests have their window, and two steps have their chunks."""

        def most(window: int) -> int:
            chunks = 2 * -(-chunk // page_size)
            return windows_for * window_pages(window + looks_back, 1 + 2 * drafts, page_size) + chunks

        specs = paged_specs([model.cache_specs, drafter and drafter.cache_specs])
        windows = dict.fromkeys(spec.window for spec in specs)
        return tuple(PoolKind(pages if window is None else min(pages, most(window)), window) for window in windows)

    def size_of(pages: int) -> int:
        return cache_bytes(model, drafter, layout, page_size, kinds_with(pages, windows_for))

    weights = sum(weight_bytes_each(module, layout) for module in (model, drafter) if module is not None)
    step = step_bytes(model, drafter, layout, chunk, max_running + step_drafts, images)
    budget = _cache_budget(options, memory, weights, step, CPU_CACHE_BYTES / layout.mesh.size if on_cpu else None)
    snapshots, windows_for = None, max_running
    if each := state_bytes(model, layout, drafts):
        asked = options.max_total_tokens and size_of(-(-options.max_total_tokens // page_size))
        room = budget - asked if asked and asked < budget else budget / 2
        max_running, snapshots = _share_states(options, max_running, each, room=room, most=budget - size_of(1))
        budget, max_drafting = budget - (1 + max_running + snapshots) * each, min(max_drafting, max_running)
    elif options.max_mamba_cache_size is not None:
        raise InvalidArgumentError("max_mamba_cache_size needs a model with recurrent layers. Leave it out.")
    # When memory is short, one whole context comes before a window for every request.
    windows_for, wanted = max_running, -(-(options.max_total_tokens or context) // page_size)
    while windows_for > 1 and size_of(wanted) > budget:
        windows_for = windows_for * 3 // 4
    fitting = 0
    for bit in reversed(range((2**31 // page_size).bit_length() - 1)):  # Token addresses are 32-bit.
        fitting += 1 << bit if size_of(fitting + (1 << bit)) <= budget else 0
    if not fitting:
        tight = (
            ", which leaves no room for a cache and a step. Raise mem_fraction_static, or lower chunked_prefill_size "
            "or max_running_requests"
        )
        raise NoRoomError(weights_need(model, layout, memory.free) + tight * (weights < memory.free) + ".")

    if options.max_total_tokens is None:
        # Free memory wobbles from run to run. Rounding keeps the pools' shapes, and so the compiled programs, the same.
        grain = 1 << max(fitting.bit_length() - 6, 0)
        pages = min(max(fitting // grain * grain, wanted * (wanted <= fitting)), max_running * wanted)
    elif (pages := -(-options.max_total_tokens // page_size)) > fitting:
        raise InvalidArgumentError(
            f"max_total_tokens is {options.max_total_tokens}, which takes {gigabytes(size_of(pages))}, but only "
            f"{fitting * page_size} tokens fit. Lower it, or raise mem_fraction_static."
        )
    total = pages * page_size
    extras = (images, _image_rows(images, layout, chunk), drafts, max_drafting, options.max_loras_per_batch, snapshots)
    kinds = kinds_with(pages, windows_for)
    return Limits(
        page_size,
        kinds,
        total,
        min(context, total),
        max_running,
        min(chunk, total),
        *extras,
        bool(options.hicache_size),
        min(step_drafts, max_drafting * drafts),
        drafter is not None and drafter.copies,
    )


def _share_states(options: EngineOptions, running: int, each: int, *, room: float, most: float) -> tuple[int, int]:
    """The running requests and the snapshots, given states of `each` bytes.

    By default they have `room`, which gives each request up to two snapshots and at least half of one. A size that the
    options ask for may take the `most`.
    """
    reuses, fitting = not options.disable_radix_cache, int(most // each) - 1
    fixed, total = options.max_running_requests is not None, options.max_mamba_cache_size
    if total is not None and fixed and (total < running or (total > running and not reuses)):
        needed = f"{'at least' if reuses else 'with disable_radix_cache just'} {running}"
        raise checks.refuse("max_mamba_cache_size", total, f"{needed}, one state for each running request of a group")
    if (total or running * fixed) > fitting > 0:
        name = "max_running_requests" if total is None else "max_mamba_cache_size"
        raise InvalidArgumentError(
            f"{name} is {getattr(options, name)}, but a request's recurrent state takes {each / 1e6:,.1f} MB, and only "
            f"{fitting} fit a group's cache. Lower it, or raise mem_fraction_static."
        )
    if total is None:
        least = min(running + -(-running // 2) * reuses, fitting) if fixed else 1
        total = max(min(int(room // each) - 1, running * (3 if reuses else 1)), least, 1)
    if not fixed:
        running = max(min(running, total * 2 // 3), 1) if reuses else total
    return running, total - running


def state_bytes(model: Decoder, layout: Layout, drafts: int) -> int:
    """One request's recurrent state, on one device."""
    return sum(_bytes_of_states(model, layout, drafts))


def _bytes_of_states(model: Decoder, layout: Layout, drafts: int) -> list[int]:
    specs = (spec.with_room_for(drafts) for spec in state_specs(model.cache_specs))
    return [layout.values_each(spec.shape, spec.axes) * spec.dtype(model.dtype).itemsize for spec in specs]


def cache_bytes(
    model: Decoder, drafter: Drafter | None, layout: Layout, page_size: int, kinds: Iterable[PoolKind]
) -> int:
    """On one device, with the spare pages."""
    pages = {kind.window: kind.pages + 1 for kind in kinds}
    return page_size * sum(
        pages[spec.window] * layout.values_each(spec.shape, spec.axes) * spec.dtype(model.dtype).itemsize
        for spec in paged_specs([model.cache_specs, drafter and drafter.cache_specs])
    )


def step_bytes(
    model: Decoder, drafter: Drafter | None, layout: Layout, chunk: int, rows: int, images: ImageShapes | None
) -> int:
    """A generous estimate of a step's activations, its copies of the logits, the penalty tables, and the images."""
    each = model.values_per_token(layout.groups)
    if drafter is not None:
        each = max(each + drafter.feature_size, drafter.values_per_token(layout.groups))
    values = 2 * max(chunk, rows) * each
    if model.vision is not None and images is not None:
        values = max(values + chunk * images.width, 2 * images.buckets[-1] * model.vision.values_per_unit)
        values += _image_rows(images, layout, chunk) * images.width
    states = 2 * rows * max(_bytes_of_states(model, layout, 0), default=0)  # The reference's copies, of one layer.
    return values * model.dtype.itemsize + states + 10 * max(rows, 32) * model.config.vocab_size * 4


def _image_rows(images: ImageShapes | None, layout: Layout, chunk: int) -> int:
    """At least all that one step can hold."""
    if images is None:
        return 0
    return max(IMAGES_KEPT * min(images.most_tokens, 256), layout.groups * images.tokens_in_step(chunk))


def _cache_budget(
    options: EngineOptions, memory: DeviceMemory, weights: int, step: int, cpu_default: float | None
) -> float:
    most = memory.free - weights - step
    if (fraction := options.mem_fraction_static) is None:
        if options.max_total_tokens is not None:
            return most
        return min(most, cpu_default or DEFAULT_FRACTION * memory.total - weights)
    if fraction * memory.total - weights > most > 0:
        remedy = (
            "" if cpu_default else ", or set XLA_PYTHON_CLIENT_MEM_FRACTION higher before JAX first uses the device"
        )
        raise InvalidArgumentError(
            f"mem_fraction_static={fraction} asks for {gigabytes(fraction * memory.total)}, but JAX has "
            f"{gigabytes(memory.free)} free and a step needs {gigabytes(step)} of that. Lower it{remedy}."
        )
    return min(fraction * memory.total - weights, most)
