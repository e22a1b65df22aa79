"""Writing safetensors files.

The `safetensors` package writes arrays that are in memory already. It has no way to take a file's tensors piece by
piece: it needs the address of every one at once, which for a shard is 5 GB. A conversion holds about 64 MiB, whatever
the model's size, so it writes its shards here.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxserve.checkpoint.io.file_names import INDEX
from jaxserve.checkpoint.io.lazy import Tensor
from jaxserve.checkpoint.io.stored import DTYPES
from jaxserve.checkpoint.io.streaming import Progress, blocks_of, bytes_of

SHARD_BYTES = 5 * 10**9
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_METADATA = {"format": "pt"}


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """One file. A failure to write it is an `OSError`."""
    path.touch()
    mode = path.stat().st_mode  # The package would leave a file that only its owner can read.
    try:
        # It ignores an array's strides.
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path, _METADATA)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def write_safetensors(folder: Path, tensors: Mapping[str, Tensor], progress: Progress) -> None:
    """Shards and their index."""
    shards: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if shards[-1] and filled + bytes_of(tensor) > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += bytes_of(tensor)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_shard(folder / file, shard, progress)
        places |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(map(bytes_of, tensors.values()))}, "weight_map": places}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_shard(path: Path, tensors: Mapping[str, Tensor], progress: Progress) -> None:
    # The format allows no gaps, so only this order aligns every tensor for readers that map the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": _METADATA}
    end = 0
    for name, tensor in ordered:
        begin, end = end, end + bytes_of(tensor)
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            for _, block in blocks_of(tensor):
                progress(file.write(block.reshape(-1).view(np.uint8).data))
