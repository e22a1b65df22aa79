"""Writes a float checkpoint in each quantized format. It rounds to the nearest level, and calibrates nothing."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxserve.checkpoint.export.safetensors_writer import write_safetensors
from jaxserve.checkpoint.io.lazy import LazyTensor, read_whole
from jaxserve.checkpoint.open import open_source, open_tensors
from jaxserve.kernels.weight_formats import Fp4, Nf4

type Packed = tuple[dict[str, np.ndarray], np.ndarray]
"""A matrix's tensors by the ends of their names, and the weights that they stand for."""

PROJECTION = re.compile(r"model\.layers\.\d+\..*(_proj|_with_mqa|wqkv|wo|w[123])\.weight")
FP8, FNUZ, GROUP = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, 64


def eight_bit(matrix: np.ndarray, dtype: Any, block: tuple[int, int], scale: str = "weight_scale") -> Packed:
    """A size of 0 in `block` is the whole axis."""
    rows, columns = (np.arange(whole) // (size or whole) for whole, size in zip(matrix.shape, block, strict=True))
    starts = [np.flatnonzero(np.diff(index, prepend=-1)) for index in (rows, columns)]
    most = 127 if dtype == np.int8 else float(ml_dtypes.finfo(dtype).max)
    scales = np.maximum.reduceat(np.maximum.reduceat(np.abs(matrix), starts[0]), starts[1], 1) / np.float32(most)
    each = scales[np.ix_(rows, columns)]
    values = np.clip(matrix / each, -most, most)
    values = (values.round() if dtype == np.int8 else values).astype(dtype)
    return {"weight": values, scale: scales}, values.astype(np.float32) * each


def _integers(matrix: np.ndarray, group: int, symmetric: bool = False) -> tuple[np.ndarray, ...]:
    """Codes, zeros, scales and the weights again. No zero is 0, which GPTQ's first version cannot hold."""
    groups = matrix.reshape(len(matrix), -1, group)
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    scales = np.maximum(np.maximum(-low, high) / 7.5 if symmetric else (high - low) / 15, 1e-6).astype(np.float16)
    zeros = np.full_like(low, 8) if symmetric else np.clip((-low / scales).round(), 1, 15)
    codes = np.clip((groups / scales).round() + zeros, 0, 15)
    weights = ((codes - zeros) * scales).reshape(matrix.shape)
    return codes.reshape(matrix.shape), zeros[..., 0], scales[..., 0], weights


def _bytes(codes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(codes[:, ::2] + 16 * codes[:, 1::2], np.uint8)


def _words(codes: np.ndarray) -> np.ndarray:
    return _bytes(codes).view(np.int32)


def _nearest(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    order = np.argsort(levels)
    return order[np.searchsorted((levels[order][1:] + levels[order][:-1]) / 2, values)].astype(np.uint8)


def awq(matrix: np.ndarray) -> Packed:
    def words(codes: np.ndarray) -> np.ndarray:
        return _words(codes.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]]).reshape(codes.shape[1], -1)

    codes, zeros, scales, weights = _integers(matrix, GROUP)
    return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}, weights


def gptq(matrix: np.ndarray, version: int = 1, order: np.ndarray | None = None, group: int = GROUP) -> Packed:
    """With `order`, the groups are cut from the columns in that order."""
    order = np.arange(matrix.shape[1]) if order is None else order
    (codes, zeros, scales, weights), back = _integers(matrix[:, order], group), np.argsort(order)
    tensors = {"qweight": _words(codes[:, back]).T, "qzeros": _words(zeros.T - (version == 1)), "scales": scales.T}
    return tensors | {"g_idx": (back // group).astype(np.int32)}, weights[:, back]


def compressed_four_bit(matrix: np.ndarray) -> Packed:
    codes, _, scales, weights = _integers(matrix, GROUP, symmetric=True)
    return {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": np.array(matrix.shape)}, weights


def nvfp4(matrix: np.ndarray) -> Packed:
    groups, levels = matrix.reshape(len(matrix), -1, 16), np.array(Fp4.levels, np.float32)
    factor = np.abs(matrix).max() / np.float32(6 * 448)
    scales = np.clip(np.abs(groups).max(-1) / (6 * factor), 2**-9, 448).astype(FP8)
    codes = _nearest(groups / (each := (scales.astype(np.float32) * factor)[..., None]), levels)
    tensors = {"weight": _bytes(codes.reshape(matrix.shape)), "weight_scale": scales, "weight_scale_2": factor}
    return tensors, (levels[codes] * each).reshape(matrix.shape)


def nf4(matrix: np.ndarray, double: bool = False) -> Packed:
    blocks, levels = matrix.reshape(-1, 64), np.array(Nf4.levels, np.float32)
    scales = np.abs(blocks).max(1)
    codes = _nearest(blocks / scales[:, None], levels)
    tensors = {"weight": _bytes(codes.reshape(-1, 2)[:, ::-1]), "weight.absmax": scales, "weight.quant_map": levels}
    state: dict[str, Any] = {"shape": matrix.shape, "blocksize": 64}
    if double:
        offset, steps = scales.mean(), np.linspace(-1, 1, 256, dtype=np.float32)
        outer = np.maximum.reduceat(np.abs(scales - offset), np.arange(0, len(scales), 256))
        stored = _nearest((scales - offset) / (each := outer.repeat(256)[: len(scales)]), steps)
        tensors |= {"weight.absmax": stored, "weight.nested_absmax": outer, "weight.nested_quant_map": steps}
        state |= {"nested_blocksize": 256, "nested_offset": float(offset)}
        scales = steps[stored] * each + offset
    tensors["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    return tensors, (levels[codes] * scales[:, None]).reshape(matrix.shape)


def _compressed(format: str, **weights: Any) -> dict[str, Any]:
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": {"weights": weights}}}


_BLOCKS, _GPTQ = {"weight_block_size": [128, 128]}, {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
_NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
_by_block = functools.partial(eight_bit, block=(128, 128), scale="weight_scale_inv")
FORMATS: dict[str, tuple[dict[str, Any], Callable[[np.ndarray], Packed]]] = {
    "FP8 by block": ({"quant_method": "fp8", **_BLOCKS}, lambda matrix: _by_block(matrix, FP8)),
    "FP8 by tensor": ({"quant_method": "modelopt", "quant_algo": "FP8"}, lambda m: eight_bit(m, FP8, (0, 0))),
    "FP8 by row": (
        _compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
        lambda matrix: eight_bit(matrix, FP8, (1, 0)),
    ),
    "FP8 e4m3fnuz by row": ({"quant_method": "fp8"}, lambda matrix: eight_bit(matrix, FNUZ, (1, 0))),
    "int8 by row": ({"quant_method": "w8a8_int8"}, lambda matrix: eight_bit(matrix, np.int8, (1, 0))),
    "int8 by block": ({"quant_method": "blockwise_int8", **_BLOCKS}, lambda matrix: _by_block(matrix, np.int8)),
    "AWQ": ({"quant_method": "awq", "bits": 4, "group_size": GROUP}, awq),
    "GPTQ": (_GPTQ, gptq),
    "GPTQ v2": (_GPTQ | {"checkpoint_format": "gptq_v2"}, functools.partial(gptq, version=2)),
    "GPTQ with desc_act": (_GPTQ | {"desc_act": True}, lambda m: gptq(m, order=np.argsort(-np.abs(m).max(0)))),
    "compressed-tensors 4-bit": (
        _compressed("pack-quantized", num_bits=4, type="int", strategy="group", group_size=GROUP),
        compressed_four_bit,
    ),
    "NVFP4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4),
    "NF4": (_NF4, nf4),
    "NF4 with double quantization": (_NF4, functools.partial(nf4, double=True)),
}


def write_quantized(
    floats: Path, output: Path, settings: dict[str, Any], pack: Callable[[str, np.ndarray], Packed]
) -> dict[str, np.ndarray]:
    """Writes the checkpoint `floats` with every projection packed. Returns all its weights, dequantized."""
    source, tensors, dequantized = open_source(floats), {}, {}
    for name, tensor in open_tensors(source).items():
        dequantized[name] = read_whole(tensor).astype(np.float32)
        if not PROJECTION.fullmatch(name):
            tensors[name] = tensor
            continue
        parts, dequantized[name] = pack(name, dequantized[name])
        for leaf, part in parts.items():
            tensors[name.removesuffix("weight") + leaf] = LazyTensor(output, part.dtype, part.shape, part.copy)
    output.mkdir()
    write_safetensors(output, tensors, lambda _: None)
    config = source.read_json("config.json") | {"quantization_config": settings}
    (output / "config.json").write_text(json.dumps(config))
    return dequantized
