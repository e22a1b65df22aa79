"""What kind of checkpoint is this? A folder, a hub repository or a GGUF file, and in which format its weights are."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxserve.checkpoint.io.file_names import INDEX, MANIFEST, ORBAX_FOLDER, SINGLE, TORCH_INDEX, TORCH_SINGLE
from jaxserve.checkpoint.io.safetensors import read_header
from jaxserve.checkpoint.io.source import UNFINISHED, HubSource, Source, is_inside
from jaxserve.checkpoint.io.stored import StoredTensor, damaged
from jaxserve.checkpoint.io.torch_files import read_torch_file
from jaxserve.errors import CheckpointError, InvalidArgumentError

logger = logging.getLogger(__name__)


def open_source(
    path: str | os.PathLike[str], revision: str | None = None, first_file: str | Sequence[str] = "config.json"
) -> Source:
    """A folder if `path` is one, else the hub repository of that name, which must hold a `first_file`.

    A GGUF file, in either place, is a checkpoint of its own.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"The model's path is {path!r}, but must be a hub id or a folder.")
    name = os.fspath(path)
    if is_gguf(name):
        from jaxserve.checkpoint.gguf.source import open_gguf

        return open_gguf(name, revision)
    folder = Path(os.path.expanduser(name))
    if name and os.path.isdir(folder):
        if revision is not None:
            raise InvalidArgumentError(
                f"revision={revision!r} applies to a hub id, and {name} is a folder. Leave it out."
            )
        if any(part.endswith(UNFINISHED) for part in folder.resolve().parts):
            raise CheckpointError(f"{name} belongs to a conversion that has not finished. Run jaxserve.convert again.")
        return Source(name, folder)
    if os.path.exists(folder) and name:
        raise CheckpointError(
            f"{name} is a file, and not GGUF. Pass the folder that holds config.json and the weights."
        )
    if not name or name.startswith((".", "~", "/")) or name.count("/") > 1:
        raise CheckpointError(
            f"There is no folder {name!r}. Pass a checkpoint's folder, or a hub id such as org/model."
        )
    return HubSource(name, revision, first_file)


def is_gguf(path: str | os.PathLike[str]) -> bool:
    """By its name, or else by its first bytes: some tools store these files under their hashes."""
    local = Path(os.path.expanduser(path))
    if local.suffix.lower() == ".gguf":
        return not os.path.isdir(local)
    if not os.path.isfile(local) or not os.access(local, os.R_OK):
        return False
    with local.open("rb") as stream:
        return stream.read(4) == b"GGUF"


def stored_format(source: Source) -> str:
    """Of several, the one that is read."""
    if source.is_gguf:
        return "GGUF"
    if source.has(MANIFEST):
        return "Orbax"
    only_torch = not any(map(source.has, (SINGLE, INDEX))) and any(map(source.has, (TORCH_SINGLE, TORCH_INDEX)))
    return "PyTorch" if only_torch else "safetensors"


def open_tensors(source: Source) -> dict[str, StoredTensor]:
    """Fetches the weight files and checks their headers."""
    match stored_format(source):
        case "GGUF":
            raise CheckpointError(
                f"{source.name} is GGUF, which loads only as the main model. Use its safetensors release."
            )
        case "Orbax":
            from jaxserve.checkpoint.io.orbax import open_orbax  # TensorStore is slow to import.

            return open_orbax(source)
        case "PyTorch":
            return _read_files(source, TORCH_SINGLE, TORCH_INDEX, read_torch_file)
    if source.has(SINGLE) or source.has(INDEX):
        return _read_files(source, SINGLE, INDEX, read_header)
    if source.files(ORBAX_FOLDER):
        raise CheckpointError(
            f"{source.name} has Orbax weights but no {MANIFEST}. Restore or download the whole checkpoint."
        )
    raise CheckpointError(
        f"{source.name} has neither {SINGLE} nor {INDEX}, and no {TORCH_SINGLE}. Download the weights, save them as "
        "safetensors (transformers' save_pretrained does), or pass load_format='dummy' for random ones."
    )


def _read_files(
    source: Source, single: str, index: str, read: Callable[[Path], dict[str, StoredTensor]]
) -> dict[str, StoredTensor]:
    """A second `save_pretrained` deletes the first one's shards, but neither its index nor its single file. So an
    index that still has shards is the newer of the two, and one that has none is the older.
    """
    files = source.read_json(index).get("weight_map") if source.has(index) else {}
    if not isinstance(files, dict) or not all(map(is_inside, files.values())):
        raise damaged(source.folder / index, "its weight_map must map tensor names to files of the checkpoint")
    shards = sorted(set(files.values()))
    if source.has(single) and single not in shards:
        if not any(map(source.has, shards)):
            return read(source.fetch([single])[0])
        logger.warning(
            "%s has both %s and shards. The shards are read; delete %s if they are stale.", source.name, single, index
        )
    headers = dict(zip(shards, map(read, source.fetch(shards)), strict=True))
    for name, shard in files.items():
        if name not in headers[shard]:
            raise damaged(source.folder / shard, f"the index lists {name} in it, but it has no such tensor")
    return {name: headers[shard][name] for name, shard in files.items()}
