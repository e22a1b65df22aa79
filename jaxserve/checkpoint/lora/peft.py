"""LoRA adapters in PEFT's format: `adapter_config.json`, and an `A` and a `B` for each module."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxserve.checkpoint.export.output import Output
from jaxserve.checkpoint.export.safetensors_writer import save_arrays
from jaxserve.checkpoint.io.lazy import read_whole
from jaxserve.checkpoint.io.safetensors import read_header
from jaxserve.checkpoint.io.torch_files import read_torch_file
from jaxserve.checkpoint.lora.adapters import Adapter
from jaxserve.checkpoint.open import open_source
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.models.config import Settings
from jaxserve.models.layers.model import Origin

CONFIG, WEIGHTS, _OLD_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_UNSUPPORTED = re.compile(
    r"use_(?!rslora).*|(?!megatron|loftq|eva|corda|runtime).*_config|modules_to_save|lora_bias|fan_in_fan_out"
    r"|layer_replication|target_parameters|trainable_token_indices|alora_invocation_tokens"
)
_SAME_BASE = (True, False, "gaussian", "eva", "orthogonal")  # The other ways to start also change the base weights.


class _AdapterSettings(Settings):
    def refuse(self, key: str, expected: str) -> CheckpointError:
        return CheckpointError(
            f"{CONFIG}: {self._prefix}{key} is {self.get(key)!r}, but must be {expected}. Use a plain LoRA adapter, "
            "or merge this one into its model with PEFT."
        )


def load_lora(path: str | os.PathLike[str], revision: str | None = None) -> Adapter:
    """The adapter in a folder or a hub repository that PEFT or `save_lora` wrote."""
    source = open_source(path, revision, CONFIG)
    config, old = source.read_json(CONFIG), source.has(_OLD_WEIGHTS) and not source.has(WEIGHTS)
    stored = (read_torch_file if old else read_header)(source.fetch([_OLD_WEIGHTS if old else WEIGHTS])[0])
    return from_peft(config, {name: read_whole(tensor) for name, tensor in stored.items()})


def from_peft(config: Mapping[str, Any], tensors: Mapping[str, Any]) -> Adapter:
    settings = _AdapterSettings(config)
    settings.expect(peft_type="LORA", bias="none")
    for key, value in config.items():
        if value and _UNSUPPORTED.fullmatch(key):
            raise settings.refuse(key, "unset")
    if settings.get("init_lora_weights", True) not in _SAME_BASE:
        raise settings.refuse("init_lora_weights", "a way that leaves the base weights as they are")
    modules: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        if (match := _TENSOR.fullmatch(name)) is None or np.ndim(tensor) != 2 or not np.size(tensor):
            raise CheckpointError(f"The adapter holds {name}, which is no lora_A or lora_B matrix of a projection.")
        modules.setdefault(match[1], {})[match[2]] = np.asarray(tensor, np.float32)
    if not modules:
        raise CheckpointError("The adapter holds no tensors. Save or download it again.")
    scales = []
    for name, module in sorted(modules.items()):
        if len(module) != 2:
            raise CheckpointError(f"The adapter has only lora_{min(module)} for {name}. Save or download it again.")
        if (rank := _for_module(settings, "r", "rank_pattern", name)) != len(module["A"]):
            raise CheckpointError(f"{name} has rank {len(module['A'])}, but {CONFIG} says {rank:g}. Correct the file.")
        divisor = math.sqrt(rank) if settings.flag("use_rslora", False) else rank
        scales.append((name, _for_module(settings, "lora_alpha", "alpha_pattern", name) / divisor))
    return Adapter(modules, tuple(scales), Origin(source=settings.get("base_model_name_or_path")))


def _for_module(settings: Settings, key: str, exceptions: str, module: str) -> float:
    patterns = settings.section(exceptions)
    try:
        own = next((each for each in settings.get(exceptions, {}) if re.fullmatch(rf"(.*\.)?({each})", module)), None)
    except re.error:
        raise settings.refuse(exceptions, "an object whose keys are patterns") from None
    return settings.number(key, 8) if own is None else patterns.number(own)


def save_lora(
    adapter: Adapter, path: str | os.PathLike[str], *, base_model: str | None = None, overwrite: bool = False
) -> None:
    """Writes a folder that PEFT and `load_lora_adapter` read. It appears whole or not at all."""
    if not isinstance(adapter, Adapter):
        raise InvalidArgumentError(f"adapter is a {type(adapter).__name__}, but must come from init_lora or load_lora.")
    ranks = {name: len(module["A"]) for name, module in adapter.modules.items()}
    alphas = {name: scale * ranks[name] for name, scale in adapter.scales}
    base_model = adapter.base.source if base_model is None else base_model
    config: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base_model}
    for key, exceptions, values in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas)):
        [(config[key], _)] = Counter(values.values()).most_common(1)
        config[exceptions] = {name: value for name, value in values.items() if value != config[key]}
    config |= {"target_modules": sorted(ranks), "bias": "none", "inference_mode": True}
    arrays = {
        f"base_model.model.{name}.lora_{key}.weight": np.asarray(array, np.float32)
        for name, module in adapter.modules.items()
        for key, array in module.items()
    }
    size = sum(array.nbytes + 2048 for array in arrays.values())
    with Output(path, overwrite, label="path", marker=CONFIG) as output, output.writing(size) as folder:
        save_arrays(folder / WEIGHTS, arrays)
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
