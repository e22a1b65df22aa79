"""What fits on the devices, worked out from the config alone, before any weight is downloaded."""

import dataclasses
import math
import os
from typing import Any, NamedTuple

from jaxserve.api import checks
from jaxserve.api.options import EngineOptions
from jaxserve.checkpoint.drafts import DraftCheckpoint
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.engine.limits import Limits, NoRoomError, cache_bytes, gpu_share, plan_limits, state_bytes, step_bytes
from jaxserve.engine.speculation.drafter import Drafter
from jaxserve.engine.speculation.model import ModelDrafter
from jaxserve.engine.speculation.ngram import NGramDrafter
from jaxserve.errors import CheckpointError, InvalidArgumentError, JaxserveError
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.splitting import weight_bytes_each
from jaxserve.sharding.devices import DeviceMemory
from jaxserve.sharding.mesh import Layout

_USEFUL_CONTEXT = 4096


class FittedModel(NamedTuple):
    """A model and its drafter, with shapes in place of weights, and the limits that the devices leave for them."""

    model: Decoder
    drafter: Drafter | None
    limits: Limits


def open_draft(checkpoint: Checkpoint, options: EngineOptions) -> DraftCheckpoint | None:
    if options.speculative_algorithm in (None, "NGRAM"):
        return None
    source = (options.speculative_draft_model_path, options.speculative_draft_model_revision)
    load_format = "dummy" if options.load_format == "dummy" else "auto"
    return DraftCheckpoint(options.speculative_algorithm or "", checkpoint, *source, load_format)


def fit_model(
    checkpoint: Checkpoint, draft: DraftCheckpoint | None, options: EngineOptions, memory: DeviceMemory, *, on_cpu: bool
) -> FittedModel:
    """A refusal names a layout that would fit."""
    arrangement = options.arrangement
    splitter = checkpoint.splitter(options.dtype, on_cpu, *arrangement)
    model, drafter = splitter.build(options.sizes), None
    if options.speculative_algorithm is not None:
        drafter = (
            NGramDrafter(model) if draft is None else ModelDrafter.of(draft.build(model, options.sizes, *arrangement))
        )
    try:
        return FittedModel(
            model, drafter, plan_limits(model, drafter, Layout.of(options.sizes), options, memory, on_cpu)
        )
    except NoRoomError as error:
        problem = f"{checkpoint.source.name} {error}"

    usual = dataclasses.replace(options, mem_fraction_static=None)  # One layout's share may not suit another.

    def fits(model: Decoder, layout: Layout) -> bool:
        try:
            context = plan_limits(model, None, layout, usual, memory, on_cpu).context_length
        except JaxserveError:
            return False
        asked = (options.context_length, options.max_total_tokens, model.config.rope.max_length, _USEFUL_CONTEXT)
        return on_cpu or context >= min(filter(None, asked))

    default = " That is with the default mem_fraction_static." * (options.mem_fraction_static is not None)
    default += " The draft is not counted in that." * (draft is not None)
    raise CheckpointError(f"{problem} {splitter.what_fits(options.sizes, fits)}{default}")


def refit(
    model: Decoder, drafter: Drafter | None, options: EngineOptions, memory: DeviceMemory, *, on_cpu: bool
) -> Limits:
    """The limits for loaded modules, given the memory before loading. The tensors can take more than the config
    foretold: a head that is not tied after all, a draft's own table, or a matrix that could not stay packed.
    """
    try:
        return plan_limits(model, drafter, Layout.of(options.sizes), options, memory, on_cpu)
    except NoRoomError as error:
        raise CheckpointError(f"With the tensors that it turned out to hold, {options.model_path} {error}") from None


def plan_memory(model_path: str | os.PathLike[str], device_bytes: float, **keywords: Any) -> dict[str, int]:
    """What `Engine(model_path, **keywords)` would put on each GPU of `device_bytes`. It needs only `config.json`.

    Raises the error that the engine would, if the model does not fit.
    """
    total = checks.number("device_bytes", device_bytes, 0, 2**62, above=True)
    options = EngineOptions.parse({"model_path": model_path, **keywords})
    checkpoint = Checkpoint(
        options.model_path, options.revision, options.json_model_override_args, options.quantization
    )
    if checkpoint.is_encoder:
        raise InvalidArgumentError("plan_memory is for decoders. An encoder has no cache, and runs on one device.")
    memory = DeviceMemory(int(total), math.floor(total * gpu_share(options)))
    model, drafter, limits = fit_model(checkpoint, open_draft(checkpoint, options), options, memory, on_cpu=False)
    layout = Layout.of(options.sizes)
    states = limits.states * state_bytes(model, layout, limits.drafts)
    return {
        "weight_bytes": sum(weight_bytes_each(module, layout) for module in (model, drafter) if module is not None),
        "cache_bytes": cache_bytes(model, drafter, layout, limits.page_size, limits.kinds) + states,
        "step_bytes": step_bytes(model, drafter, layout, limits.chunk, limits.sampled_rows, limits.images),
        "max_total_tokens": limits.total_tokens,
        "tokens_in_all_groups": limits.total_tokens * options.dp_size,
        "context_length": limits.context_length,
        "max_running_requests": limits.max_running * options.dp_size,
    }
