"""`json_model_override_args`: keys that replace those of `config.json`. None is left without effect."""

import difflib
import json
from collections.abc import Collection, Mapping
from typing import Any

from jaxserve.errors import InvalidArgumentError

_READ_OUTSIDE_THE_MODEL: tuple[str, ...] = ("eos_token_id", "quantization_config", "compression_config")
_READ_OUTSIDE_THE_MODEL += ("text_config.quantization_config", "text_config.compression_config")
_MODEL_SECTIONS = ("text_config", "vision_config")  # Their keys are replaced one by one.
_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")


def parse_overrides(overrides: str | Mapping[str, Any] | None) -> Mapping[str, Any]:
    try:
        parsed = json.loads(overrides) if isinstance(overrides, str) else overrides
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"json_model_override_args is not valid JSON: {error}.") from None
    if not isinstance(parsed, Mapping | None):
        raise InvalidArgumentError(f"json_model_override_args is {overrides!r}, but must be a JSON object.")
    return parsed or {}


def apply_overrides(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Rope has two spellings, and the file's must not hide an override in the other."""
    if isinstance(by_layer := config.get("rope_parameters"), dict) and "full_attention" in by_layer:
        for key in changes.keys() & {"rope_scaling", *_ROPE_BASICS}:
            raise InvalidArgumentError(
                f"json_model_override_args sets {key}, but this config has a rope for each kind of layer. "
                "Override rope_parameters as a whole."
            )
    merged = dict(config)
    for name in _ROPE_SECTIONS:
        if isinstance(section := config.get(name), dict):
            if any(name in changes for name in _ROPE_SECTIONS):
                merged |= {key: section[key] for key in _ROPE_BASICS if key in section} | {name: None}
            else:
                merged[name] = {key: changes.get(key, value) for key, value in section.items()}
    merged |= changes
    for name in _MODEL_SECTIONS:
        if isinstance(config.get(name), dict) and isinstance(changes.get(name), Mapping):
            merged[name] = apply_overrides(config[name], changes[name])
    return merged


def check_overrides(changes: Mapping[str, Any], keys_read: Collection[str]) -> None:
    known = [*keys_read, *_READ_OUTSIDE_THE_MODEL]
    nested = [
        f"{name}.{key}" for name in _MODEL_SECTIONS if isinstance(changes.get(name), Mapping) for key in changes[name]
    ]
    for key in (*changes, *nested):
        if key not in known:
            remedy = "".join(f"Did you mean {near}?" for near in difflib.get_close_matches(str(key), known, 1))
            raise InvalidArgumentError(
                f"json_model_override_args sets {key}, which has no effect on this model. {remedy or 'Leave it out.'}"
            )
