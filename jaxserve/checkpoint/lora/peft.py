"""LoRA adapters in PEFT's format: `adapter_config.json`, and the tensors of each module."""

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
from jaxserve.checkpoint.lora.stacks import STACKS, by_expert, is_stack, join_experts, side_by_side
from jaxserve.checkpoint.open import open_source
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.models.config import Settings
from jaxserve.models.layers.model import Origin

CONFIG, WEIGHTS, _OLD_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?P<nesting>(?:\.base_layer)*)\.(?:lora_(?:embedding_)?(?P<factor>[AB])"
    r"|lora_(?P<magnitude>magnitude)_vector|(?P<whole>weight|bias)$)(?:\.default)?(?:\.weight)?"
)
_UNSUPPORTED = re.compile(
    r"use_(?!rslora|dora).*|(?!megatron|loftq|eva|corda|runtime).*_config|lora_bias|fan_in_fan_out"
    r"|layer_replication|trainable_token_indices|alora_invocation_tokens"
)
_TABLE = re.compile(r"(.*\.)?(embed_tokens|tok_embeddings|(?P<head>lm_head|output))")
_TOWER = re.compile(r"(.*\.)?(vis(ion|ual)|audio|embed_(vision|audio)|multi_modal|connector).*")
_ROUTER = re.compile(r".*\.(gate|router)")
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
    modules, scales = _modules(settings, tensors), {}
    for name, module in modules.items():
        if len(factors := module.keys() & {"A", "B"}) == 1 or ("magnitude" in module and not factors):
            raise CheckpointError(f"The adapter has only lora_{min(module)} for {name}. Save or download it again.")
        if factors:
            scales[name] = _scale(settings, name, module)
    join_experts(modules, scales)
    # Training on text leaves a tower's B at zero.
    idle = {name for name in scales if _TOWER.fullmatch(name) and modules[name].keys() == {"A", "B"}}
    for name in (name for name in idle if len(modules) > 1 and not modules[name]["B"].any()):
        del modules[name], scales[name]
    return Adapter(modules, tuple(sorted(scales.items())), Origin(source=settings.get("base_model_name_or_path")))


def _modules(settings: Settings, tensors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    modules: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        match = _TENSOR.fullmatch(name)
        if match is None or not np.size(tensor) or (match["factor"] and np.ndim(tensor) != 2):
            raise CheckpointError(f"The adapter holds {name}, which is no lora_A or lora_B matrix of a projection.")
        module, key = match["module"], match["factor"] or match["magnitude"] or match["whole"]
        if match["whole"] and (match["nesting"] or not _named(settings, "modules_to_save", module, within=True)):
            if not (_TABLE.fullmatch(module) and key == "weight"):
                raise CheckpointError(f"The adapter holds {name}, which is no lora_A or lora_B matrix of a projection.")
            key = "base"
        elif module.endswith(".experts"):  # PEFT wraps the module once for each of its stacks, the first innermost.
            stacks = [stack for stack in STACKS if _named(settings, "target_parameters", f"{module}.{stack}")]
            if (nesting := match["nesting"].count(".")) >= len(stacks):
                raise settings.refuse("target_parameters", f"a list that names the stack which {name} is for")
            module = f"{module}.{stacks[-1 - nesting]}"
        modules.setdefault(module, {})[key] = np.asarray(tensor, np.float32)
    if not modules:
        raise CheckpointError("The adapter holds no tensors. Save or download it again.")
    return modules


def _named(settings: Settings, key: str, name: str, within: bool = False) -> bool:
    """Whether a list has an ending of the name or, `within`, of a module that it is part of."""
    if not isinstance(ends := settings.get(key, []), list) or not all(isinstance(end, str) for end in ends):
        raise settings.refuse(key, "a list of names")
    return any(f"{end}." in f"{name}." if within else f".{name}".endswith(f".{end}") for end in ends)


def _scale(settings: Settings, name: str, module: dict[str, Any]) -> float:
    """Also gives a stack of experts its first axis."""
    own = f"{name}.weight" if _named(settings, "target_parameters", f"{name}.weight") else name
    rank, found = _for_module(settings, "r", "rank_pattern", own), len(module["A"])
    if is_stack(name) and rank % 1 == 0 and found % rank == 0 and module["B"].shape[1] == found:
        module.update(by_expert(module, int(rank)))
    elif rank != found or is_stack(name):
        raise CheckpointError(f"{name} has rank {found}, but {CONFIG} says {rank:g}. Correct the file.")
    if settings.flag("use_dora", False) != ("magnitude" in module) or (is_stack(name) and "magnitude" in module):
        raise CheckpointError(
            f"use_dora does not agree with the tensors of {name}. Save or download the adapter again."
        )
    divisor = math.sqrt(rank) if settings.flag("use_rslora", False) else rank
    return _for_module(settings, "lora_alpha", "alpha_pattern", own) / divisor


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
    # PEFT adapts stacks and routers as parameters, and everything else as a module.
    targets = {name: f"{name}.weight" if _ROUTER.fullmatch(name) else name for name, _ in adapter.scales}
    as_parameters = sorted(own for name, own in targets.items() if own != name or is_stack(name))
    ranks = {own: adapter.modules[name]["A"].shape[-2] for name, own in targets.items()}
    alphas = {targets[name]: scale * ranks[targets[name]] for name, scale in adapter.scales}
    base_model = adapter.base.source if base_model is None else base_model
    config: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base_model}
    for key, exceptions, values in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas)):
        [(config[key], _)] = Counter(values.values() or [8]).most_common(1)
        config[exceptions] = {name: value for name, value in values.items() if value != config[key]}
    config |= {"target_modules": sorted(ranks.keys() - as_parameters), "bias": "none", "inference_mode": True}
    whole = sorted(name for name, module in adapter.modules.items() if module.keys() & {"weight", "bias"})
    dora = any("magnitude" in module for module in adapter.modules.values())
    kinds = {"target_parameters": as_parameters, "modules_to_save": whole, "use_dora": dora}
    config |= {key: value for key, value in kinds.items() if value}
    arrays = {
        f"base_model.model.{_stored_name(adapter, name, key)}": np.asarray(array, np.float32)
        for name, module in adapter.modules.items()
        for key, array in (side_by_side(module) if is_stack(name) else module).items()
    }
    size = sum(array.nbytes + 2048 for array in arrays.values())
    with Output(path, overwrite, label="path", marker=CONFIG) as output, output.writing(size) as folder:
        save_arrays(folder / WEIGHTS, arrays)
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _stored_name(adapter: Adapter, name: str, key: str) -> str:
    if is_stack(name):
        experts, _, stack = name.rpartition(".")
        outside = sum(f"{experts}.{later}" in adapter.modules for later in STACKS[STACKS.index(stack) + 1 :])
        return f"{experts}{'.base_layer' * outside}.lora_{key}.weight"
    if key in ("A", "B"):
        is_embedding = (table := _TABLE.fullmatch(name)) and not table["head"]
        return f"{name}.lora_embedding_{key}" if is_embedding else f"{name}.lora_{key}.weight"
    base = "base_layer.weight" if "A" in adapter.modules[name] else "weight"
    return f"{name}.{ {'magnitude': 'lora_magnitude_vector', 'base': base}.get(key, key) }"
