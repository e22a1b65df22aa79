"""Reading a safetensors file's header, which says where each tensor lies.

The `safetensors` package is not used for this: its NumPy side has no FP8, and it either maps the whole file into
memory or reads a whole tensor for each slice.
"""

import json
from pathlib import Path

from jaxserve.checkpoint.io.stored import DTYPES, StoredTensor, damaged, is_shape
from jaxserve.errors import CheckpointError

_MAX_HEADER = 100_000_000  # The format's own limit.


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
                )
            length = int.from_bytes(start, "little")
            if length > min(_MAX_HEADER, size - 8):
                raise damaged(path, f"its {size:,} bytes do not start with a whole safetensors header")
            text = file.read(length)
    except OSError as error:
        raise damaged(path, str(error)) from None
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise damaged(path, "its header is not a JSON object")
    header.pop("__metadata__", None)

    tensors = {name: _parse_entry(path, name, entry, 8 + length) for name, entry in header.items()}
    end = 8 + length
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != end:
            raise damaged(path, f"{name} does not start where the tensor before it ends")
        end += tensor.nbytes
    if end != size:
        raise damaged(path, f"it has {size:,} bytes, but its header describes {end:,}")
    return tensors


def _parse_entry(path: Path, name: str, entry: object, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            if dtype not in DTYPES:
                raise CheckpointError(f"{name} in {path} has the unsupported dtype {dtype}. Use a float checkpoint.")
            if is_shape(shape):
                tensor = StoredTensor(path, data_start + begin, DTYPES[dtype], tuple(shape))
                if tensor.nbytes == end - begin:
                    return tensor
    raise damaged(path, f"its header entry for {name} is malformed")
