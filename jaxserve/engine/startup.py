"""From options to a loaded model and its runner, on every host alike."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

import jaxserve
from jaxserve.api.options import EngineOptions
from jaxserve.checkpoint.drafts import DraftCheckpoint
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.checkpoint.mapping.cache_scales import read_scale_file
from jaxserve.checkpoint.open import open_source
from jaxserve.checkpoint.tokenizer.tokenizer import TOKENIZER_FILES, Tokenizer
from jaxserve.engine.limits import Limits, gpu_share
from jaxserve.engine.memory_plan import fit_model, open_draft, refit
from jaxserve.engine.speculation.model import ModelDrafter
from jaxserve.engine.step.catalogue import CompiledPrograms
from jaxserve.engine.step.programs.state import Shapes
from jaxserve.engine.step.runner import Runner
from jaxserve.errors import CheckpointError, InvalidArgumentError, gigabytes
from jaxserve.images.prompts import ImageProcessor
from jaxserve.kernels.ops import choose_ops, import_kernels
from jaxserve.models.config import PixelSettings, whole_numbers
from jaxserve.models.determinism import check_has_fixed_order
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.params import parameter_types
from jaxserve.sharding.devices import DeviceMemory, find_devices, host_memory, memory_of
from jaxserve.sharding.hosts import Hosts
from jaxserve.sharding.mesh import Layout

logger = logging.getLogger(__name__)

_OWN_TO_EACH_HOST = {
    *("model_path", "revision", "node_rank", "dist_init_addr", "dist_timeout", "log_level"),
    *("speculative_draft_model_path", "speculative_draft_model_revision"),
    *("tokenizer_path", "skip_tokenizer_init", "chat_template", "reasoning_parser", "tool_call_parser"),
    *("served_model_name", "random_seed", "max_queued_requests"),
}


class Started(NamedTuple):
    """All that a decoder's engine is made of, once its weights are on the devices."""

    draft: DraftCheckpoint | None
    runners: list[Runner]
    """One for each replica."""
    limits: Limits
    tokenizer: Tokenizer | None
    eos_ids: frozenset[int]
    processor: ImageProcessor | None
    facts: dict[str, Any]
    """For `get_server_info`."""


def start(checkpoint: Checkpoint, options: EngineOptions, hosts: Hosts) -> Started:
    """All that can be refused is settled before the weights are downloaded."""
    _check_agreement(options, checkpoint, hosts)
    devices = find_devices(options.device, options.tp_size, hosts.count, gpu_share(options), options.replicas)
    layout, *others = (Layout.of(options.sizes, own) for own in itertools.batched(devices, options.tp_size))
    device = layout.local_devices[0]
    on_cpu = device.platform == "cpu"
    with ThreadPoolExecutor(1, "jaxserve-start") as thread:  # A GPU takes a second to hand over its memory.
        own = thread.submit(memory_of, devices if others else layout.local_devices)
        import_kernels(device)
    memory = DeviceMemory.least(hosts.exchange(list(own.result())))
    if (asked := 1e9 * (options.hicache_size or 0)) > (free := host_memory().free):
        raise InvalidArgumentError(
            f"hicache_size asks for {gigabytes(asked)}, but the host has {gigabytes(free)} free."
        )
    draft = open_draft(checkpoint, options)
    model, drafter, limits = fit_model(checkpoint, draft, options, memory, on_cpu=on_cpu)
    if limits.context_length < (context := options.context_length or model.config.rope.max_length):
        by_choice = options.max_total_tokens is not None or on_cpu
        logger.log(
            logging.WARNING if options.max_total_tokens is None else logging.INFO,
            "The cache holds %d tokens, so the context is cut from %d to that. Raise %s for more.",
            *(limits.total_tokens, context, "max_total_tokens" if by_choice else "mem_fraction_static or tp_size"),
        )
    needs = model.kernel_needs | (set() if drafter is None else drafter.kernel_needs)
    if options.enable_deterministic_inference:
        check_has_fixed_order(model, "enable_deterministic_inference")
    ops = choose_ops(needs, device, options.kernel_backend, deterministic=options.enable_deterministic_inference)
    if options.moe_a2a_backend == "ragged":
        if not model.experts_per_token:
            raise InvalidArgumentError("moe_a2a_backend needs a model with experts, and this one is dense.")
        if options.enable_deterministic_inference:
            raise InvalidArgumentError(
                "enable_deterministic_inference does not work with moe_a2a_backend. Leave it out."
            )
        ops = dataclasses.replace(ops, ragged=True)
    tokenizer, eos_ids, processor = load_text_side(checkpoint, model, options)

    path = options.quantization_param_path
    scales = None if path is None else read_scale_file(path, len(model.layers))
    begun = CompiledPrograms(Shapes(model, drafter, ops, layout, limits))
    try:
        fingerprint = checkpoint.load(model, layout, options.load_format, scales, identify=hosts)
        if draft is not None and isinstance(drafter, ModelDrafter):
            draft.load(drafter.draft, model, layout)
        processor = None if model.vision is None else processor
        limits = refit(model, drafter, options, memory, on_cpu=on_cpu)
        hosts.exchange("loaded")
        runners = [Runner(model, drafter, ops, layout, limits, processor, begun=begun)]
    except BaseException:
        begun.clear()
        raise
    facts = {
        "dtype": str(model.dtype),
        "quantization": checkpoint.scheme and checkpoint.scheme.kind,
        "speculative_algorithm": options.speculative_algorithm if draft is None else draft.algorithm,
        "speculative_num_steps": limits.drafts or None,
        "speculative_max_batch_size": limits.max_drafting or None,
        "commit": checkpoint.source.commit,
        "fingerprint": fingerprint,
        "cache_scales": scales,
        "kernels": ops.report(needs),
        "generation_config": checkpoint.generation_config(),
        "device": f"{device.platform}:{device.id}",
        "device_kind": device.device_kind,
    }
    runners += [Runner(*_copied((model, drafter), other), ops, other, limits, processor, True) for other in others]
    return Started(draft, runners, limits, tokenizer, eos_ids, processor, facts)


def _copied(modules: Any, layout: Layout) -> tuple[Any, Any]:
    leaves, structure = jax.tree.flatten(modules)
    return jax.tree.unflatten(
        structure, jax.device_put(leaves, [like.sharding for like in parameter_types(modules, layout)])
    )


def _check_agreement(options: EngineOptions, checkpoint: Checkpoint, hosts: Hosts) -> None:
    """Ranks that compile different programs would hang, or add up unrelated numbers."""
    shared = {name: value for name, value in dataclasses.asdict(options).items() if name not in _OWN_TO_EACH_HOST}
    shared |= {f"config.json's {key}": value for key, value in checkpoint.config.items()}
    shared |= {"the version of jaxserve": jaxserve.__version__, "the version of JAX": jax.__version__}
    if "vision_config" in checkpoint.config:
        shared |= {f"the image processor's {key}": value for key, value in checkpoint.preprocessor_config().items()}
    commit = "the model's commit"  # A folder has none, and may be a copy of any.
    ranks = hosts.exchange({name: repr(value) for name, value in shared.items()} | {commit: checkpoint.source.commit})
    for rank, theirs in enumerate(ranks):
        for name in sorted(theirs.keys() | ranks[0].keys()):
            values = (ranks[0].get(name), theirs.get(name))
            if values[0] != values[1] and (name != commit or all(values)):
                raise InvalidArgumentError(
                    f"The ranks disagree: {name} is {values[0]} on rank 0 and {values[1]} on rank {rank}. "
                    "Start every rank with the same model and options."
                )


def load_text_side(
    checkpoint: Checkpoint, model: Decoder, options: EngineOptions
) -> tuple[Tokenizer | None, frozenset[int], ImageProcessor | None]:
    """The tokenizer, the end tokens and the image processor."""
    tokenizer = None if options.node_rank else load_tokenizer(checkpoint, options)
    eos_ids = _eos_ids(checkpoint.generation_config(), checkpoint.config, tokenizer, model.config.vocab_size)
    return tokenizer, eos_ids, _image_processor(checkpoint, model, options.image_settings)


def _image_processor(checkpoint: Checkpoint, model: Decoder, changes: Mapping[str, Any]) -> ImageProcessor | None:
    settings = PixelSettings({} if model.vision is None else {**checkpoint.preprocessor_config(), **changes})
    processor = None if model.vision is None else model.vision.processor(settings)
    for key in changes.keys() - settings.read:
        raise InvalidArgumentError(f"mm_process_config sets {key}, which has no effect on this model. Leave it out.")
    return processor


def load_tokenizer(checkpoint: Checkpoint, options: EngineOptions) -> Tokenizer | None:
    if options.skip_tokenizer_init:
        return None
    if options.tokenizer_path in (None, options.model_path):
        return Tokenizer(checkpoint.source, options.chat_template)
    return Tokenizer(open_source(options.tokenizer_path or "", first_file=TOKENIZER_FILES), options.chat_template)


def _eos_ids(
    generation: Mapping[str, Any], config: Mapping[str, Any], tokenizer: Tokenizer | None, vocab_size: int
) -> frozenset[int]:
    """Every end token that the checkpoint names anywhere. One outside the vocabulary can never be drawn."""
    ids = [] if tokenizer is None or tokenizer.eos_id is None else [tokenizer.eos_id]
    for file, settings in (("generation_config.json", generation), ("config.json", config)):
        value = whole_numbers(settings.get("eos_token_id"))
        ids += [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise CheckpointError(f"{file}: eos_token_id is {value!r}, but must be an id or a list of ids. Correct it.")
    return frozenset(token for token in ids if 0 <= token < vocab_size)
