"""What a checkpoint's settings say about its quantization. A method or a variant that is not known is refused."""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxserve.checkpoint.source import Source
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.models.config import Settings

ON_LOAD = ("fp8", "int8")
_MODELOPT_FILE = "hf_quant_config.json"
_SKIP_KEYS = ("ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules", "llm_int8_skip_modules")


@dataclass(frozen=True)
class Scheme:
    method: str
    kind: str
    """fp8, int8, uint4, fp4 or nf4; or gguf, where each tensor has its own."""
    block: tuple[int, int] | None = None
    """The rows and columns that share a scale. Otherwise a row or the whole tensor does."""
    skipped: tuple[str, ...] = ()
    on_load: bool = False
    """The checkpoint holds floats."""
    symmetric: bool = True
    scattered: bool = False
    """The columns of a group are not neighbours."""

    def group(self, columns: int) -> int:
        return self.block[1] if self.block else columns

    @property
    def skips_shared_experts(self) -> bool:
        """They then stay apart from the routed ones, since one stack cannot hold two formats."""
        return any(re.search("shared_(experts|mlp)(?!_gate)", name) for name in self.skipped)

    def skips(self, module: str) -> bool:
        """Only a forecast, for the memory plan: the tensors decide. Every tool writes these lists in its own way."""
        return any(
            re.match(name[3:], module) if name.startswith("re:") else fnmatch.fnmatchcase(f".{module}.", f"*.{name}.*")
            for name in self.skipped
        )


def read_scheme(config: Mapping[str, Any], source: Source, quantization: str | None) -> Scheme | None:
    """`quantization` quantizes a float checkpoint, or names what a quantized one is."""
    stored = _stored_scheme(config, source)
    if quantization is None or (stored is not None and quantization in (stored.kind, stored.method)):
        return stored
    if stored is not None:
        raise InvalidArgumentError(
            f"quantization is {quantization!r}, but {source.name} is already {stored.kind} ({stored.method}). "
            "Leave it out."
        )
    if quantization not in ON_LOAD:
        raise InvalidArgumentError(f"quantization is {quantization!r}, but for a float checkpoint must be fp8 or int8.")
    return Scheme(quantization, quantization, on_load=True)


class _QuantizationSettings(Settings):
    def refuse(self, key: str, expected: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint's quantization is not supported: {self._prefix}{key} is {self.get(key)!r}, but must be "
            f"{expected}. Use another release of the model."
        )

    def part(self, key: str) -> "_QuantizationSettings":
        if not isinstance(value := self.get(key), dict):
            raise self.refuse(key, "an object")
        return _QuantizationSettings(value, f"{self._prefix}{key}.")

    def block(self, key: str) -> tuple[int, int]:
        match self.get(key):
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self.refuse(key, "two positive integers")

    def groups(self, default: int | None = None) -> tuple[int, int] | None:
        return None if self.get("group_size") == -1 else (1, self.integer("group_size", default))

    def skipped(self) -> tuple[str, ...]:
        names: list[str] = []
        for key in _SKIP_KEYS:
            value = self.get(key, [])
            try:
                names += [re.compile(name[3:]) and name if name.startswith("re:") else name for name in value]
            except (re.error, TypeError, AttributeError):
                raise self.refuse(key, "a list of module names or patterns") from None
        return tuple(names)


def _stored_scheme(config: Mapping[str, Any], source: Source) -> Scheme | None:
    if source.is_gguf:
        if config.get("quantization_config"):
            raise InvalidArgumentError(f"quantization_config has no effect on the GGUF {source.name}. Leave it out.")
        return Scheme("gguf", "gguf")
    if config.get("quantization_config"):
        settings = _QuantizationSettings(config).part("quantization_config")
    elif source.has(_MODELOPT_FILE):
        settings = _QuantizationSettings(source.read_json(_MODELOPT_FILE), f"{_MODELOPT_FILE}: ").part("quantization")
    else:
        return None
    methods: tuple[str, ...] = ("fp8", "w8a8_fp8", "w8a8_int8", "blockwise_int8", "compressed-tensors", "modelopt")
    methods += ("modelopt_fp4", "awq", "gptq", "bitsandbytes")
    method = settings.choice("quant_method", methods, "modelopt" if "quant_algo" in settings else None)
    if method.startswith("modelopt"):
        if settings.choice("quant_algo", ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4")) != "NVFP4":
            return Scheme(method, "fp8", skipped=settings.skipped())
        settings.expect(group_size=16)
        return Scheme("modelopt_fp4", "fp4", (1, 16), settings.skipped())
    if method == "awq":
        settings.expect(bits=4, zero_point=True)
        settings.choice("version", ("gemm", "GEMM"), "gemm")
        return Scheme(method, "uint4", settings.groups(128), settings.skipped())
    if method == "gptq":
        settings.expect(bits=4, pack_dtype="int32", rotation=None)
        if settings.get("dynamic"):
            raise settings.refuse("dynamic", "empty")
        layouts = ("gptq", "gptq_v2")
        layout, groups = (
            settings.choice("checkpoint_format", layouts, settings.choice("format", layouts, "gptq")),
            settings.groups(128),
        )
        scattered = settings.flag("desc_act", False) and groups is not None
        return Scheme(layout, "uint4", groups, settings.skipped(), scattered=scattered)
    if method == "bitsandbytes":
        settings.expect(load_in_4bit=True, bnb_4bit_quant_storage="uint8")
        settings.choice("bnb_4bit_quant_type", ("nf4",))
        return Scheme(method, "nf4", (1, 64), settings.skipped())
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    settings.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    settings.choice("scale_fmt", ("float", "ue8m0"), "float")
    if (kind := "int8" if method.endswith("int8") else "fp8") == "fp8":
        settings.choice("fmt", ("e4m3", "e4m3fn", "e4m3fnuz"), "e4m3")
    blockwise = method == "blockwise_int8" or "weight_block_size" in settings
    return Scheme(method, kind, settings.block("weight_block_size") if blockwise else None, settings.skipped())


def _compressed_tensors(settings: _QuantizationSettings) -> Scheme:
    formats = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized")
    usual = settings.choice("format", formats)
    for key in ("sparsity_config", "transform_config"):
        if settings.get(key):
            raise settings.refuse(key, "empty")
    groups, found = settings.part("config_groups"), set()
    for name in settings.get("config_groups"):
        layout = groups.part(name).choice("format", formats, usual)
        weights = groups.part(name).part("weights")
        packed, integers = layout.endswith("pack-quantized"), layout == "pack-quantized"
        weights.expect(num_bits=4 if packed else 8, **{} if integers else {"symmetric": True})
        if weights.get("actorder") not in (None, False, "weight", "static"):  # These leave the columns in order.
            raise weights.refuse("actorder", "null, weight or static")
        if integers:
            weights.expect(type="int")
            by_group = weights.choice("strategy", ("channel", "group")) == "group"
            symmetric = weights.flag("symmetric", True)
            found.add(
                Scheme("compressed-tensors", "uint4", weights.groups() if by_group else None, symmetric=symmetric)
            )
            continue
        if packed:
            weights.expect(type="float", group_size=16)
            found.add(Scheme("compressed-tensors-nvfp4", "fp4", (1, 16)))
            continue
        strategy = weights.choice("strategy", ("tensor", "channel", "block", "group"))
        block = weights.block("block_structure") if strategy == "block" else None
        block = (1, weights.integer("group_size")) if strategy == "group" else block
        kind = "fp8" if weights.choice("type", ("float", "int"), "int") == "float" else "int8"
        found.add(Scheme("compressed-tensors", kind, block))
    if len(found) != 1:
        raise settings.refuse("config_groups", "groups whose weights all have one type and block size")
    return replace(found.pop(), skipped=settings.skipped())
