"""What a checkpoint's settings say about its quantization. A method or a variant that is not known is refused."""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxserve.checkpoint.io.source import Source
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.kernels.weight_formats import EightBit, Fp4, Fp8, Int8, Mxfp4, Nf4, Uint4, WeightFormat
from jaxserve.models.config import Settings

ON_LOAD = {format.name: format for format in (Fp8(), Int8())}
_MODELOPT_FILE = "hf_quant_config.json"
_SKIP_KEYS = ("ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules", "llm_int8_skip_modules")


@dataclass(frozen=True)
class Scheme:
    method: str
    format: WeightFormat | None
    """None for GGUF, where each tensor has its own."""
    block: tuple[int, int] | None = None
    """The rows and columns that share a scale. Otherwise a row or the whole tensor does."""
    skipped: tuple[str, ...] = ()
    on_load: EightBit | None = None
    """If the checkpoint holds floats, what they are quantized to."""
    symmetric: bool = True
    scattered: bool = False
    """The columns of a group are not neighbours."""

    @property
    def kind(self) -> str:
        """What users know it as, in `quantization` and in the server's info."""
        return self.method if self.format is None else self.format.name

    def group(self, columns: int) -> int:
        return self.block[1] if self.block else columns

    @property
    def expanded(self) -> bool:
        """No 8-bit format in memory has zeros or an order of columns, so such weights are held as floats."""
        return isinstance(self.format, EightBit) and (self.scattered or not self.symmetric)

    @property
    def skips_shared_experts(self) -> bool:
        """They then stay apart from the routed ones, since one stack cannot hold two formats."""
        return any(re.search("shared_(experts?|mlp)(?!s?_gate)", name) for name in self.skipped)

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
    if not isinstance(quantization, str) or quantization not in ON_LOAD:
        raise InvalidArgumentError(f"quantization is {quantization!r}, but for a float checkpoint must be fp8 or int8.")
    return Scheme(quantization, ON_LOAD[quantization], on_load=ON_LOAD[quantization])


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

    def left_out(self) -> tuple[str, ...]:
        """GPTQ's `dynamic` maps patterns of modules to their own settings. After `-:`, a pattern's stay in floats."""
        rules = self.get("dynamic") or {}
        try:
            if not any(own for pattern, own in rules.items() if not pattern.startswith("-:")):
                return tuple(f"re:{re.compile(pattern[2:]).pattern}" for pattern in rules if pattern.startswith("-:"))
        except (re.error, AttributeError):
            pass
        raise self.refuse("dynamic", "an object whose patterns only leave modules out, and give none other settings")


def _in_config(config: Mapping[str, Any]) -> _QuantizationSettings | None:
    """`compression_config` is compressed-tensors' older key, under which the method may be its older name."""
    top = _QuantizationSettings(config)
    for section in (top, *([top.part("text_config")] if isinstance(top.get("text_config"), dict) else [])):
        if section.get("quantization_config"):
            return section.part("quantization_config")
        if older := section.get("compression_config"):
            settings = section.part("compression_config")
            settings.choice("quant_method", ("compressed-tensors", "sparseml"), "compressed-tensors")
            return _QuantizationSettings(older | {"quant_method": "compressed-tensors"}, settings._prefix)
    return None


def _stored_scheme(config: Mapping[str, Any], source: Source) -> Scheme | None:
    settings = _in_config(config)
    if source.is_gguf:
        if settings is not None:
            raise InvalidArgumentError(f"quantization_config has no effect on the GGUF {source.name}. Leave it out.")
        return Scheme("gguf", None)
    if settings is None:
        if not source.has(_MODELOPT_FILE):
            return None
        settings = _QuantizationSettings(source.read_json(_MODELOPT_FILE), f"{_MODELOPT_FILE}: ").part("quantization")
    methods: tuple[str, ...] = ("fp8", "w8a8_fp8", "w8a8_int8", "blockwise_int8", "compressed-tensors", "modelopt")
    methods += ("modelopt_fp4", "mxfp4", "awq", "gptq", "bitsandbytes")
    method = settings.choice("quant_method", methods, "modelopt" if "quant_algo" in settings else None)
    if method.startswith("modelopt"):
        if settings.choice("quant_algo", ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4")) != "NVFP4":
            return Scheme(method, Fp8(), skipped=settings.skipped())
        settings.expect(group_size=16)
        return Scheme("modelopt_fp4", Fp4(), (1, 16), settings.skipped())
    if method == "mxfp4":
        return Scheme(method, Mxfp4(), (1, 32), settings.skipped())
    if method == "awq":
        settings.expect(bits=4, zero_point=True)
        settings.choice("version", ("gemm", "GEMM"), "gemm")
        return Scheme(method, Uint4(), settings.groups(128), settings.skipped())
    if method == "gptq":
        settings.expect(bits=4, pack_dtype="int32", rotation=None)
        layouts = ("gptq", "gptq_v2")
        layout = settings.choice("checkpoint_format", layouts, settings.choice("format", layouts, "gptq"))
        groups = settings.groups(128)
        scattered = settings.flag("desc_act", False) and groups is not None
        return Scheme(layout, Uint4(), groups, settings.skipped() + settings.left_out(), scattered=scattered)
    if method == "bitsandbytes":
        settings.expect(load_in_4bit=True, bnb_4bit_quant_storage="uint8")
        settings.choice("bnb_4bit_quant_type", ("nf4",))
        return Scheme(method, Nf4(), (1, 64), settings.skipped())
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    settings.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    settings.choice("scale_fmt", ("float", "ue8m0"), "float")
    if not (integers := method.endswith("int8")):
        settings.choice("fmt", ("e4m3", "e4m3fn", "float8_e4m3fn", "e4m3fnuz"), "e4m3")
    blockwise = method == "blockwise_int8" or "weight_block_size" in settings
    block = settings.block("weight_block_size") if blockwise else None
    return Scheme(method, Int8() if integers else Fp8(), block, settings.skipped())


def _compressed_tensors(settings: _QuantizationSettings) -> Scheme | None:
    if settings.get("transform_config"):
        raise settings.refuse("transform_config", "empty")
    if settings.get("sparsity_config"):  # Dense weights hold their zeros as any other values.
        settings.part("sparsity_config").choice("format", ("dense",))
    if not settings.get("config_groups") and settings.get("format", "dense") == "dense":
        return None  # Only sparse, or with scales only for the cache.
    formats = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized")
    usual, groups = settings.choice("format", formats), settings.part("config_groups")
    found = {
        _compressed_weights(group.part("weights"), group.choice("format", formats, usual))
        for group in map(groups.part, settings.get("config_groups"))
    }
    if len(found) != 1:
        raise settings.refuse("config_groups", "groups whose weights all have one type and block size")
    return replace(found.pop(), skipped=settings.skipped())


def _compressed_weights(weights: _QuantizationSettings, layout: str) -> Scheme:
    in_order = weights.get("actorder") in (None, False, "weight", "static")
    if not in_order and weights.get("actorder") not in (True, "group", "dynamic"):
        raise weights.refuse("actorder", "null, weight, static, group or dynamic")
    if layout == "nvfp4-pack-quantized":
        weights.expect(num_bits=4, symmetric=True, type="float", group_size=16)
        if not in_order:
            raise weights.refuse("actorder", "null, weight or static")
        return Scheme("compressed-tensors-nvfp4", Fp4(), (1, 16))
    packed = layout == "pack-quantized"
    if (bits := weights.get("num_bits", 4 if packed else 8)) != 8 and not (packed and bits == 4):
        raise weights.refuse("num_bits", "4 or 8" if packed else "8")
    floats = weights.choice("type", ("int",) if packed else ("float", "int"), "int") == "float"
    if floats:
        weights.expect(symmetric=True)
    strategy = weights.choice("strategy", ("channel", "group", *(("tensor", "block") if bits == 8 else ())))
    block = weights.groups() if strategy == "group" else None
    return Scheme(
        "compressed-tensors",
        Fp8() if floats else Int8() if bits == 8 else Uint4(),
        weights.block("block_structure") if strategy == "block" else block,
        symmetric=weights.flag("symmetric", True),
        scattered=not in_order and block is not None,
    )
