"""Saves tensors through Orbax, without ever holding more than a few blocks of them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorstore as ts

from jaxserve.checkpoint.io.file_names import MANIFEST, ORBAX_FOLDER
from jaxserve.checkpoint.io.lazy import Tensor
from jaxserve.checkpoint.io.orbax import FORMAT_VERSION, reason, stored_dtype
from jaxserve.checkpoint.io.streaming import BLOCK_BYTES, Progress, blocks_of
from jaxserve.errors import JaxserveError

CHUNK_BYTES = 256 << 10


def write_orbax(folder: Path, tensors: Mapping[str, Tensor], progress: Progress) -> None:
    registry = ocp.type_handlers.create_type_handler_registry(
        (_Leaf, _Streamer(progress)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax prints a warning without it.
    )
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, use_compression=False, type_handler_registry=registry)
    try:
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(folder / ORBAX_FOLDER, {name: _Leaf(tensor) for name, tensor in tensors.items()})
    except JaxserveError:
        raise
    except ValueError as error:  # How TensorStore reports a full disk.
        raise OSError(reason(error)) from error
    # Orbax looks only for this file's presence. Its text is the writer's own path, which should not be published.
    (folder / ORBAX_FOLDER / "commit_success.txt").write_text("")
    files = sorted(path for path in (folder / ORBAX_FOLDER).rglob("*") if path.is_file())
    manifest = {
        "format_version": FORMAT_VERSION,
        "tensors": {name: tensor.dtype.name for name, tensor in tensors.items()},
        "files": {path.relative_to(folder).as_posix(): path.stat().st_size for path in files},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


@dataclass
class _Leaf:
    """One type for Orbax to dispatch on, which JAX does not take apart even if the tensor is a tuple."""

    tensor: Tensor


class _Streamer(ocp.type_handlers.NumpyHandler):
    """Orbax's own handler needs every array in memory at once. It restores what this one writes."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        # A commit makes one file, so small tensors share a transaction.
        transaction, pending = ts.Transaction(atomic=True), 0
        for leaf, info in zip(values, infos, strict=True):
            tensor = leaf.tensor
            chunk = _chunk_shape(tensor.shape, tensor.dtype.itemsize)
            store = await ts.open(
                _spec(info, tensor, chunk), create=True, context=info.ts_context, transaction=transaction
            )
            for place, block in blocks_of(tensor, *chunk[:1]):
                await store[place].write(block.view(stored_dtype(block.dtype)))
                self._progress(block.nbytes)
                if (pending := pending + block.nbytes) >= 2 * BLOCK_BYTES:
                    await transaction.commit_async()
                    transaction, pending = ts.Transaction(atomic=True), 0
                    store = store.with_transaction(transaction)
        await transaction.commit_async()
        return []


def _spec(info: Any, tensor: Tensor, chunk: list[int]) -> dict[str, Any]:
    kvstore = {
        "driver": "ocdbt",
        "base": {"driver": "file", "path": f"{info.parent_dir}/ocdbt.process_0/"},  # Where Orbax collects from.
        "path": f"{info.name}/",
        "cache_pool": "cache_pool#ocdbt",
        # Each commit rewrites the index nodes that it touches, and Orbax's default is one node for everything.
        "config": {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 1 << 20},
    }
    metadata = {
        "shape": tensor.shape,
        "data_type": stored_dtype(tensor.dtype).name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    return {"driver": "zarr3", "kvstore": kvstore, "metadata": metadata, "store_data_equal_to_fill_value": True}


def _chunk_shape(shape: tuple[int, ...], itemsize: int) -> list[int]:
    """Near-square tiles, since a mesh may split rows or columns, and made by halving, as its shares mostly are."""
    chunk = [max(size, 1) for size in shape]
    while math.prod(chunk) * itemsize > CHUNK_BYTES:
        if len(chunk) > 2 and chunk[0] > 1:  # A stack of experts is read one expert at a time.
            chunk[0] = 1
        else:
            axis = chunk.index(max(chunk))
            chunk[axis] = -(-chunk[axis] // 2)
    return chunk
