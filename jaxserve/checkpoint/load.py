"""From a hub id or a folder to a model on the device."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxserve.checkpoint.fingerprint import LocalFiles
from jaxserve.checkpoint.io.file_names import INDEX
from jaxserve.checkpoint.io.lazy import Tensor
from jaxserve.checkpoint.io.source import Source
from jaxserve.checkpoint.io.stored import StoredTensor
from jaxserve.checkpoint.mapping.cache_scales import with_cache_scales
from jaxserve.checkpoint.mapping.fused import split_fused
from jaxserve.checkpoint.mapping.names import pieces_of
from jaxserve.checkpoint.mapping.stacked import published_names
from jaxserve.checkpoint.mapping.tied import untie, with_one_table
from jaxserve.checkpoint.mapping.weights import load_weights, randomize_weights
from jaxserve.checkpoint.open import open_source, open_tensors, stored_format
from jaxserve.checkpoint.overrides import apply_overrides, check_overrides, parse_overrides
from jaxserve.checkpoint.quant.loading import decode_quantized, plan_quantized, quantizable_modules
from jaxserve.checkpoint.quant.quantize import as_compressed_tensors
from jaxserve.checkpoint.quant.schemes import read_scheme
from jaxserve.checkpoint.sentence_files import ACTIVATION_KEYS, scores_by_answer
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.models.config import Arrangement, Settings
from jaxserve.models.encoders.base import EncoderModel
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.model import Model, Origin
from jaxserve.models.layers.params import parameters
from jaxserve.models.registry import ENCODERS, encoder_family
from jaxserve.models.splitting import Splitter, weight_bytes_each, weights_need
from jaxserve.sharding.devices import find_devices, memory_of
from jaxserve.sharding.hosts import Hosts
from jaxserve.sharding.mesh import Layout, Sizes

if TYPE_CHECKING:
    from jaxserve.checkpoint.gguf.source import GgufSource

logger = logging.getLogger(__name__)

_DTYPE_ALIASES = {"half": "float16", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class Checkpoint:
    """A checkpoint whose configs have been read. Its weights are not touched until `load`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        revision: str | None = None,
        overrides: str | Mapping[str, Any] | None = None,
        quantization: str | None = None,
    ) -> None:
        self._changes = parse_overrides(overrides)
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgumentError(f"The model's path is {path!r}, but must be a hub id or a folder.")
        self.files = LocalFiles(path)
        self.source = open_source(path, revision)
        # One repository may hold several GGUF files.
        self._commit = self.source.commit and " ".join(["commit", self.source.commit, *Path(path).parts[2:]])
        self.config = apply_overrides(_stored_config(self.source), self._changes)
        self.scheme = read_scheme(self.config, self.source, quantization)
        self._gguf = cast("GgufSource", self.source).weights if self.source.is_gguf else None

    def generation_config(self) -> dict[str, Any]:
        file = "generation_config.json"
        return self.source.read_json(file) if self.source.has(file) else {}

    def preprocessor_config(self) -> dict[str, Any]:
        """transformers 5 saves it inside the processor's."""
        if self.source.has(file := "processor_config.json") and isinstance(
            nested := self.source.read_json(file).get("image_processor"), dict
        ):
            return nested
        return self.source.read_json(file) if self.source.has(file := "preprocessor_config.json") else {}

    @property
    def is_encoder(self) -> bool:
        return encoder_family(self.config) is not None

    def build_encoder(self, dtype: DTypeLike | None, on_cpu: bool) -> EncoderModel:
        """The model with shapes in place of weights."""
        if self.scheme is not None:
            raise InvalidArgumentError("An encoder runs only in floats. Use a float checkpoint, without quantization.")
        config = Settings(self.config)
        if (family := encoder_family(config)) is None:
            raise config.refuse("architectures", f"a list that names one of {', '.join(ENCODERS)}")
        model = family.from_config(config, _resolve_dtype(dtype, on_cpu))
        check_overrides(self._changes, config.read)
        return model

    def splitter(
        self, dtype: DTypeLike | None, on_cpu: bool, fuse_shared: bool = True, fp8_cache: bool = False
    ) -> Splitter:
        scheme = self.scheme
        if scheme is not None and scheme.skips_shared_experts:
            fuse_shared = False
        finish: Callable[[Decoder, Layout], None] | None
        finish = None if scheme is None else functools.partial(plan_quantized, scheme)
        if self._gguf is not None:
            self._gguf.check_routing(self.config)
            finish, fuse_shared = self._gguf.plan, fuse_shared and self._gguf.experts_are_alike
        arrangement = Arrangement(fuse_shared=fuse_shared, fp8_cache=fp8_cache)
        try:
            splitter = Splitter(self.config, _resolve_dtype(dtype, on_cpu), arrangement, finish)
        except CheckpointError as error:
            if self._gguf is None:
                raise
            raise CheckpointError(f"The metadata of {self.source.name}, read as a {error}") from None
        scores = ACTIVATION_KEYS & self._changes.keys() and scores_by_answer(self.source)
        check_overrides(self._changes, splitter.keys_read | ACTIVATION_KEYS if scores else splitter.keys_read)
        return splitter

    def quantized(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the config of a checkpoint that holds what `quantization` would make while loading."""
        if self.scheme is None or self.scheme.on_load is None or self.is_encoder:
            raise InvalidArgumentError(f"quantization needs a decoder in floats, which {self.source.name} is not.")
        model = self.splitter("float32", True).whole
        tensors, settings = as_compressed_tensors(
            model, open_tensors(self.source), quantizable_modules(model), self.scheme.on_load
        )
        return tensors, self.config | {"quantization_config": settings}

    def load(
        self,
        model: Model,
        layout: Layout,
        load_format: str = "auto",
        cache_scales: list[float] | None = None,
        *,
        identify: Hosts | None = None,
    ) -> str | None:
        """With hosts to `identify` it, returns the fingerprint of what was loaded: a commit, or a hash of files."""
        if load_format not in ("auto", "safetensors", "gguf", "dummy"):
            raise InvalidArgumentError(f"load_format is {load_format!r}, but must be auto, safetensors, gguf or dummy.")
        stored = stored_format(self.source)
        if load_format not in ("auto", "dummy", stored.lower()):
            raise InvalidArgumentError(
                f"load_format is {load_format!r}, but {self.source.name} is {stored}. Pass 'auto'."
            )
        opened = {} if load_format == "dummy" or self._gguf is not None else open_tensors(self.source)
        if not self.source.commit:
            self.files.uses(tensor.path for tensor in opened.values())
        # A rank that names a commit speaks for all: their folders are copies of it.
        commit = next(filter(None, identify.exchange(self._commit)), None) if identify else None
        with self.files.hashing(identify) if identify and not commit else contextlib.nullcontext() as result:
            try:
                self._fill(model, layout, None if load_format == "dummy" else opened, cache_scales)
                fingerprint = result() if result else commit
            finally:
                self.files.check_unchanged()
        config = model.config_json if isinstance(model, Decoder) else json.dumps(self.config)
        stored_shapes = {name: tensor.shape for name, tensor in opened.items()}
        model.origin = Origin(config, self.source, stored_shapes, packed=self.scheme is not None)
        return fingerprint

    def _fill(
        self, model: Model, layout: Layout, opened: dict[str, StoredTensor] | None, cache_scales: list[float] | None
    ) -> None:
        if opened is None:
            randomize_weights(model, layout)
            return
        tensors: Mapping[str, Tensor]
        if self._gguf is not None and isinstance(model, Decoder):
            tensors = with_cache_scales(model, self._gguf.decode(model, layout), cache_scales)
        else:
            tensors = published_names(model, opened)
            if isinstance(model, Decoder):
                _drop_absent_tower(model, tensors)
                tensors = with_cache_scales(model, tensors, cache_scales)
                if self.scheme is not None:
                    tensors = decode_quantized(self.scheme, model, layout, tensors)
        if isinstance(model, Decoder):
            tensors = self._settle_head(model, tensors)
        load_weights(model, split_fused(model, tensors), layout)

    def _settle_head(self, model: Decoder, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """As in transformers, a stored head that differs from the embedding wins over a config that ties them."""
        tensors, head = with_one_table(model, stored), f"{model.tensor_names['head']}.weight"
        if model.config.tied_head and head in tensors:
            if "tie_word_embeddings" in {**self._changes, **(self._changes.get("text_config") or {})}:
                raise InvalidArgumentError(
                    f"json_model_override_args ties the head to the embedding, but {head} differs from it. "
                    "Leave tie_word_embeddings out."
                )
            logger.warning("config.json ties the head to the embedding, but %s differs from it, and is used.", head)
            untie(model)
        return tensors


def _drop_absent_tower(model: Decoder, tensors: Mapping[str, Tensor]) -> None:
    """Fine-tunes and quantized copies often keep the config, but hold only the text's weights."""
    own = ((path, param) for path, param in parameters(model) if path[0] == "vision")
    modules = {piece.name.rpartition(".")[0] for path, param in own for piece in pieces_of(model, path, param.shape)}
    if modules and modules.isdisjoint(name.rpartition(".")[0] for name in tensors):
        logger.warning("config.json describes a vision tower, but the weights have none, so only text is read.")
        model.vision = None


def _stored_config(source: Source) -> dict[str, Any]:
    """Qwen3-Embedding-8B names the architecture with a head, but holds the body alone."""
    config = source.read_json("config.json")
    if config.get("architectures") == ["Qwen3ForCausalLM"] and source.has("modules.json") and source.has(INDEX):
        names = source.read_json(INDEX).get("weight_map")
        if isinstance(names, dict) and "lm_head.weight" not in names and not config.get("tie_word_embeddings"):
            return config | {"architectures": ["Qwen3Model"]}
    return config


def load_model(
    path: str | os.PathLike[str],
    dtype: DTypeLike | None = "auto",
    *,
    revision: str | None = None,
    device: str | None = None,
    load_format: str = "auto",
    json_model_override_args: str | Mapping[str, Any] | None = None,
    quantization: str | None = None,
    disable_shared_experts_fusion: bool = False,
    tp_size: int = 1,
    ep_size: int = 1,
) -> Any:
    """The Flax module of a hub id, a folder or a GGUF file, as `Engine.model`. The keywords are `Engine`'s."""
    checkpoint = Checkpoint(path, revision, json_model_override_args, quantization)
    sizes = Sizes(tp_size, ep_size).checked()
    layout = Layout.of(sizes, find_devices(device, tp_size))
    on_cpu = layout.devices[0].platform == "cpu"
    if checkpoint.is_encoder:
        if tp_size > 1:
            raise InvalidArgumentError(f"tp_size={tp_size} has no use with an encoder, which runs on one device.")
        checkpoint.load(encoder := checkpoint.build_encoder(dtype, on_cpu), layout, load_format)
        return encoder
    splitter = checkpoint.splitter(dtype, on_cpu, not disable_shared_experts_fusion)
    model, free = splitter.build(sizes), memory_of(layout.devices).free

    def fits(model: Decoder, layout: Layout) -> bool:
        return layout.groups == 1 and weight_bytes_each(model, layout) <= free

    if not fits(model, layout):
        problem = weights_need(model, layout, free)
        raise CheckpointError(f"{checkpoint.source.name} {problem}. {splitter.what_fits(sizes, fits)}")
    checkpoint.load(model, layout, load_format)
    return model


def _resolve_dtype(dtype: Any, on_cpu: bool) -> np.dtype:
    if dtype is None or (isinstance(dtype, str) and dtype == "auto"):
        return jnp.dtype("float32" if on_cpu else "bfloat16")
    try:
        resolved = jnp.dtype(_DTYPE_ALIASES.get(dtype, dtype))
    except (TypeError, ValueError):
        resolved = jnp.dtype(object)
    if resolved.name not in ("float32", "bfloat16", "float16"):
        raise InvalidArgumentError(f"dtype is {dtype!r}, but must be auto, float32, bfloat16 or float16.")
    return resolved
