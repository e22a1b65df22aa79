"""The scales of an FP8 cache: one for each layer's keys and one for its values."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxserve.checkpoint.io.lazy import LazyTensor, Tensor, read_scales
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.models.layers.contracts import paged_specs
from jaxserve.models.layers.decoder import Decoder

SCALE_ENDING = (
    r"\.(?:self_attn|attention)\.(?:attn\.|[qkv]+_proj\.)?"
    r"(?P<of>k|v|kv|q|prob)(?:_scale|_output_scale|_proj\.output_scale|(?:_cache)?\.scale)"
)
"""What follows a layer's number in a scale's name, in each tool's spelling. Those of q and prob are not used."""
_STORED = re.compile(rf"model\.layers\.(\d+){SCALE_ENDING}")


def read_scale_file(path: str, layers: int) -> list[float]:
    """`quantization_param_path`. The file has a scale for each rank that made it, and the largest covers them all."""
    try:
        cache = json.loads(Path(os.path.expanduser(path)).read_bytes())["kv_cache"]
        if cache["dtype"] != "float8_e4m3fn":
            raise ValueError(f"kv_cache.dtype is {cache['dtype']!r}, not float8_e4m3fn")
        ranks = list(cache["scaling_factor"].values())
        if any(len(rank) != layers for rank in ranks):
            raise ValueError(f"a rank does not have the model's {layers} layers")
        scales = [[float(rank[str(layer)]) for rank in ranks] for layer in range(layers)]
        if not all(0 < scale < math.inf for layer in scales for scale in layer):
            raise ValueError("a scale is not a positive number")
        return list(map(max, scales))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise InvalidArgumentError(
            f"quantization_param_path {path} cannot be used: {reason}. It must be JSON with "
            "kv_cache.scaling_factor[rank][layer]."
        ) from None


def with_cache_scales(model: Decoder, stored: Mapping[str, Tensor], given: list[float] | None) -> dict[str, Tensor]:
    """`given` wins over the checkpoint's scales, and the default is 1. A cache of floats needs none."""
    found = {name: match for name in stored if (match := _STORED.fullmatch(name))}
    tensors = {name: tensor for name, tensor in stored.items() if name not in found}
    if not any(spec.fp8 for spec in paged_specs(model.cache_specs)):
        return tensors
    scales = np.ones((model.config.num_layers, 2), np.float32) * np.array(given or [1])[:, None]
    for name, match in found.items():
        if given is None and int(match[1]) < len(scales) and match["of"] in ("k", "v", "kv"):
            if (scale := read_scales(name, stored[name])).size != 1 or scale.item() <= 0:
                raise CheckpointError(
                    f"{name} is not one positive number. Pass quantization_param_path, or a float cache."
                )
            scales[int(match[1]), ["kv".index(part) for part in match["of"]]] = scale.item()
    for layer, (pair, spec) in enumerate(zip(scales, model.cache_specs, strict=True)):
        if any(own.fp8 for own in paged_specs([spec])):  # A recurrent layer has none, nor one that reads another's.
            tensors[f"model.layers.{layer}.cache_scales"] = LazyTensor(Path(), pair.dtype, pair.shape, pair.copy)
    return tensors
