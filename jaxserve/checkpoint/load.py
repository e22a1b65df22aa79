"""From a hub id or a folder to a model on the device."""

import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxserve.checkpoint.safetensors import open_tensors
from jaxserve.checkpoint.source import open_source
from jaxserve.checkpoint.weights import load_weights, randomize_weights
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.models.config import Settings
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.params import weight_bytes
from jaxserve.models.registry import build_model
from jaxserve.sharding.devices import find_device, gigabytes, memory_of
from jaxserve.sharding.mesh import Layout

_DTYPE_ALIASES = {"half": "float16", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class Checkpoint:
    """A checkpoint whose configs have been read. Its weights are not touched until `load`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        revision: str | None = None,
        overrides: str | Mapping[str, Any] | None = None,
    ) -> None:
        changes = _parse_overrides(overrides)
        self.source = open_source(path, revision)
        self.config = {**self.source.read_json("config.json"), **changes}
        if quantization := self.config.get("quantization_config"):
            method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
            raise CheckpointError(
                f"{self.source.name} is quantized ({method}), which is not supported. Use its float checkpoint."
            )

    def generation_config(self) -> dict[str, Any]:
        file = "generation_config.json"
        return self.source.read_json(file) if self.source.has(file) else {}

    def build(self, dtype: DTypeLike | None, device: jax.Device) -> Decoder:
        """The model with shapes in place of weights. Refuses one that `device` cannot hold."""
        model = build_model(Settings(self.config), _resolve_dtype(dtype, device))
        if (needed := weight_bytes(model)) > (free := memory_of(device).free):
            smaller = "dtype='bfloat16', " if model.dtype == jnp.float32 else ""
            raise CheckpointError(
                f"{self.source.name} needs {gigabytes(needed)} for its weights in {model.dtype}, but the "
                f"{device.device_kind} device has {gigabytes(free)} free. Use {smaller}a smaller model or a "
                "larger device."
            )
        return model

    def load(self, model: Decoder, layout: Layout, load_format: str = "auto") -> None:
        if load_format == "dummy":
            randomize_weights(model, layout)
        elif load_format in ("auto", "safetensors"):
            load_weights(model, open_tensors(self.source), layout)
        else:
            raise InvalidArgumentError(f"load_format is {load_format!r}, but must be auto, safetensors or dummy.")


def load_model(
    path: str | os.PathLike[str],
    dtype: DTypeLike | None = "auto",
    *,
    revision: str | None = None,
    device: str | None = None,
    load_format: str = "auto",
    json_model_override_args: str | Mapping[str, Any] | None = None,
) -> Decoder:
    """The Flax module of a hub id or a folder, the same as `Engine.model`. The keywords are `Engine`'s."""
    checkpoint = Checkpoint(path, revision, json_model_override_args)
    target = find_device(device)
    model = checkpoint.build(dtype, target)
    checkpoint.load(model, Layout.over([target]), load_format)
    return model


def _resolve_dtype(dtype: Any, device: jax.Device) -> np.dtype:
    if dtype is None or (isinstance(dtype, str) and dtype == "auto"):
        return jnp.dtype("float32" if device.platform == "cpu" else "bfloat16")
    try:
        resolved = jnp.dtype(_DTYPE_ALIASES.get(dtype, dtype))
    except (TypeError, ValueError):
        resolved = jnp.dtype(object)
    if resolved.name not in ("float32", "bfloat16", "float16"):
        raise InvalidArgumentError(f"dtype is {dtype!r}, but must be auto, float32, bfloat16 or float16.")
    return resolved


def _parse_overrides(overrides: str | Mapping[str, Any] | None) -> Mapping[str, Any]:
    try:
        parsed = json.loads(overrides) if isinstance(overrides, str) else overrides
    except ValueError as error:
        raise InvalidArgumentError(f"json_model_override_args is not valid JSON: {error}.") from None
    if not isinstance(parsed, Mapping | None):
        raise InvalidArgumentError(f"json_model_override_args is {overrides!r}, but must be a JSON object.")
    return parsed or {}
