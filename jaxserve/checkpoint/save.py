"""From a module back to a checkpoint, with the names and the layout of the one that it was loaded from."""

import functools
import json
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxserve.checkpoint.export.folder import export
from jaxserve.checkpoint.export.output import Output
from jaxserve.checkpoint.io.lazy import LazyTensor, Tensor
from jaxserve.checkpoint.lora.adapters import Adapter, arrange, sites_of
from jaxserve.checkpoint.lora.own_weights import split
from jaxserve.checkpoint.mapping.fused import fused_parts
from jaxserve.checkpoint.mapping.names import Piece, pieces_of
from jaxserve.checkpoint.mapping.stacked import unstacked
from jaxserve.checkpoint.open import open_tensors
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.edits import LowRank
from jaxserve.models.layers.model import Model
from jaxserve.models.layers.params import parameters

logger = logging.getLogger(__name__)

_HERE = Path("the model")


def save_model(
    model: Any, path: str | os.PathLike[str], *, lora: Adapter | None = None, overwrite: bool = False
) -> None:
    """Writes a folder that transformers and `Engine` load, with the config and the tokenizer, and `lora` merged in.

    It appears whole or not at all. Tensors that the module has no place for, such as a NextN layer's, are copied.
    """
    if not isinstance(model, Model) or (source := model.origin.source) is None:
        raise InvalidArgumentError(
            f"model is a {type(model).__name__}, but must come from load_model or Engine.model. A draft has save_draft."
        )
    if model.origin.packed:
        raise InvalidArgumentError(
            "The model was loaded from GGUF or quantized weights, which cannot be written back. Load its float "
            "checkpoint, and save that, with the adapter as lora."
        )
    if not isinstance(lora, Adapter | None) or (lora is not None and not isinstance(model, Decoder)):
        raise InvalidArgumentError("lora must come from init_lora or load_lora, and needs a decoder.")
    if not source.has("config.json"):
        logger.warning("%s is gone, so the new checkpoint has no tokenizer. Copy one beside it.", source.name)
    config, low_ranks = _with_dtype(json.loads(model.origin.config_json), model.dtype.name), dict[Any, LowRank]()
    if lora is not None and isinstance(model, Decoder):
        rest, own = split(model, lora)
        for index, layer in enumerate(arrange(model, rest, sites_of(model), np, np.float32)):
            low_ranks |= {("layers", index, *role.split("."), "weight"): each for role, each in layer.items()}
        model = model.with_weights(own)
    parts = _published(model, low_ranks)
    tensors = _as_stored(model, parts)
    if isinstance(model, Decoder) and model.config.tied_head and model.head is not None:  # The adapter has untied it.
        head = f"{model.tensor_names['head']}.weight"
        tensors, config = tensors | {head: parts[head]}, _untied(config)
    if (others := model.origin.stored.keys() - tensors.keys()) and source.has("config.json"):
        tensors |= {name: tensor for name, tensor in open_tensors(source).items() if name in others}
    with Output(path, overwrite, source.folder, label="path") as output:
        export(output, "safetensors", tensors, config, source)


def _published(model: Model, low_ranks: Mapping[Any, LowRank]) -> dict[str, LazyTensor]:
    """Every part of every parameter, by the name in the family's table. Only a few are on the host at a time."""
    arrays = {path: param.get_value() for path, param in parameters(model) if path[-1] != "cache_scales"}

    @functools.lru_cache(4)
    def on_host(path: tuple[Any, ...]) -> np.ndarray:
        weight = np.asarray(jax.device_put(arrays[path], may_alias=False))  # An array would keep its host copy.
        return _merged(weight, low_ranks[path]) if path in low_ranks else weight

    def part(path: tuple[Any, ...], piece: Piece) -> np.ndarray:
        return np.reshape(piece.view(on_host(path)), piece.shape)

    return {
        piece.name: LazyTensor(_HERE, array.dtype, piece.shape, functools.partial(part, path, piece))
        for path, array in arrays.items()
        for piece in pieces_of(model, path, array.shape)
    }


def _as_stored(model: Model, parts: dict[str, LazyTensor]) -> dict[str, Tensor]:
    """Under the checkpoint's own names, fused and stacked where it had them so."""
    latest = functools.lru_cache(1)(lambda compute: compute())  # A large tensor is written a block at a time.

    def lazy(
        like: LazyTensor, shape: tuple[int, ...], compute: Callable[..., np.ndarray], *arguments: Any
    ) -> LazyTensor:
        return LazyTensor(_HERE, like.dtype, shape, functools.partial(latest, functools.partial(compute, *arguments)))

    if not (stored := model.origin.stored):  # Its weights were made at random.
        return dict(parts)
    for name, shapes, blocks in fused_parts(model):
        own = [parts[part] for part in shapes]
        parts[name] = lazy(own[0], (sum(part.shape[0] for part in own), *own[0].shape[1:]), _joined, own, blocks)
    if isinstance(model, Decoder) and model.head is None and not model.headless:
        parts[f"{model.tensor_names['head']}.weight"] = parts[f"{model.tensor_names['embed']}.weight"]
    tensors: dict[str, Tensor] = {}
    for name, shape in stored.items():
        spelled = model.respelled(name)
        if experts := [each for each in unstacked(model, spelled, shape) if each.name in parts]:
            tensors[name] = lazy(parts[experts[0].name], shape, _stacked, experts, parts, shape)
        elif spelled in parts:
            tensors[name] = parts[spelled]
    return tensors


def _joined(parts: list[LazyTensor], blocks: int) -> np.ndarray:
    whole = np.concatenate([part.compute().reshape(blocks, -1, *part.shape[1:]) for part in parts], axis=1)
    return whole.reshape(-1, *whole.shape[2:])


def _stacked(experts: list[Any], parts: Mapping[str, LazyTensor], shape: tuple[int, ...]) -> np.ndarray:
    stack = np.empty(shape, parts[experts[0].name].dtype)
    for each in experts:
        each.of(stack[each.expert])[...] = parts[each.name].compute()
    return stack


def _merged(weight: np.ndarray, low_rank: LowRank) -> np.ndarray:
    experts, rank = len(weight) if low_rank.stacked else 1, low_rank.b.shape[-1]
    added = low_rank.b.reshape(experts, -1, rank) @ low_rank.a.reshape(experts, rank, -1)
    gains = 1 if low_rank.stretch is None else 1 + low_rank.stretch.reshape(-1, 1)
    return (
        np.asarray(weight.reshape(added.shape).astype(np.float32) * gains + added)
        .astype(weight.dtype)
        .reshape(weight.shape)
    )


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    text = {"text_config": _untied(config["text_config"])} if "text_config" in config else {}
    return config | text | {"tie_word_embeddings": False}


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """transformers loads a model, and each of its parts, in the type that the config names."""
    own = {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    parts = {
        key: _with_dtype(value, dtype)
        for key, value in config.items()
        if key.endswith("_config") and isinstance(value, dict)
    }
    return config | parts | own
