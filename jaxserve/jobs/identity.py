"""What makes an engine the same engine, for a job that resumes on it."""

import hashlib
import json
import weakref
from typing import TYPE_CHECKING, Any

from jaxserve.jobs.errors import JobError

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

_OPTIONS = ("dtype", "quantization", "kv_cache_dtype", "random_seed", "skip_tokenizer_init")
_updated: "weakref.WeakKeyDictionary[Engine, tuple[int, str]]" = weakref.WeakKeyDictionary()


def model_identity(engine: "Engine") -> dict[str, Any]:
    """All that decides an engine's results. It comes from what the engine holds; no file is read."""
    info, tokenizer = engine.get_server_info(), engine.tokenizer
    overrides, template = info["json_model_override_args"], tokenizer and tokenizer.chat_template
    identity = {
        "model": info["fingerprint"],
        **{name: info.get(name) for name in _OPTIONS},
        "reasoning_parser": info["reasoning_parser"] if (info.get("parsers") or {}).get("reasoning") else None,
        "tool_call_parser": None if info["tool_call_parser"] == "auto" else info["tool_call_parser"],
        "load_format": "dummy" if info["load_format"] == "dummy" else None,
        "json_model_override_args": (json.loads(overrides) if isinstance(overrides, str) else overrides) or None,
        "quantization_param_path": (scales := info.get("cache_scales")) and digest(scales),
        "chat_template": digest(template) if template else None,
        # Texts to embed are cut to this. A generator's follows from the memory, and may be raised to retry rows.
        "context_length": None if engine.capabilities.schedules else info["context_length"],
        "embedding_length": info.get("embedding_length"),
        "lora_adapters": info.get("lora_adapters") or None,
        "weight_version": None if (version := info.get("weight_version")) == "default" else version,
    }
    if info["tokenizer_path"] not in (None, info["model_path"]):
        backend = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        identity["tokenizer_path"] = digest([backend, tokenizer.bos_token, tokenizer.eos_token])
    if info.get("mm_process_config"):
        identity["mm_process_config"] = json.loads(info["mm_process_config"])
    if info["enable_deterministic_inference"]:
        identity["enable_deterministic_inference"] = True
    if updates := info.get("weight_updates"):
        identity["updated_weights"] = info["update_fingerprint"] or _served_weights(engine, updates)
    return json.loads(json.dumps(identity))


def _served_weights(engine: "Engine", updates: int) -> str:
    """Weights that came as tensors are hashed only once a job asks, so that a training loop does not pay for it."""
    import jax
    import numpy as np
    import xxhash

    if _updated.get(engine, (0, ""))[0] != updates:
        hashed = xxhash.xxh3_128()
        for array in jax.tree.leaves(engine.model):
            # Of a copy, since JAX keeps the host's version of an array for as long as the array lives.
            hashed.update(np.ascontiguousarray(array.copy()).reshape(-1).view(np.uint8).data)
        _updated[engine] = updates, f"arrays {hashed.hexdigest()}"
    return _updated[engine][1]


def check_unchanged(before: dict[str, Any], now: dict[str, Any]) -> None:
    """Of two results of `get_server_info`, while a job runs. Other adapters may come and go."""
    adapters = now.get("lora_adapters", {})
    changed = [
        f"the adapter {name}" for name, own in before.get("lora_adapters", {}).items() if adapters.get(name, own) != own
    ]
    if changed := changed + ["the model"] * (before.get("weight_updates") != now.get("weight_updates")):
        raise JobError(f"The weights of {changed[0]} were replaced while the job ran. Restore them to resume.")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
