"""Writes named tensors, a config and the files that go with them as a checkpoint's folder."""

import json
import shutil
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.checkpoint.blocks import Progress, Tensor, blocks_of, bytes_of
from jaxserve.checkpoint.output import Output
from jaxserve.checkpoint.safetensors import DTYPES, INDEX, MANIFEST
from jaxserve.checkpoint.sentence_modules import read_modules
from jaxserve.checkpoint.source import Source
from jaxserve.errors import CheckpointError
from jaxserve.progress import progress_bar

SHARD_BYTES = 5 * 10**9
_CODES = {dtype: code for code, dtype in DTYPES.items()}
# A config's auto_map names *.py files, without which transformers cannot load it. They are copied and never run.
_COMPANIONS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py", "*.md", "LICEN[CS]E*", "NOTICE*")
_REWRITTEN = ("config.json", MANIFEST, "*.index.json")


def export(
    output: Output, format: str, tensors: Mapping[str, Tensor], config: Mapping[str, Any], files: Mapping[str, Path]
) -> None:
    """`files` are copied, each to its name in the output."""
    if not tensors:
        raise CheckpointError("The checkpoint holds no tensors. Download or copy it again.")
    for name, tensor in tensors.items():
        if tensor.dtype not in _CODES:
            raise CheckpointError(f"{name} in {tensor.path} is {tensor.dtype}, which cannot be stored. Cast it first.")
    if format == "orbax":
        from jaxserve.checkpoint.orbax_writer import write_orbax as write
    else:
        write = write_safetensors
    total = sum(map(bytes_of, tensors.values()))
    # The margin is for headers, checksums and the padding of Orbax's edge chunks.
    needed = total + total // 100 + 2048 * len(tensors) + sum(path.stat().st_size for path in files.values())
    with (
        output.writing(needed) as folder,
        progress_bar(total, "Writing", unit="B", unit_scale=True) as bar,
    ):
        write(folder, tensors, bar.update)
        for name, path in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        # Last, since no library loads a folder without it.
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def companion_files(source: Source) -> dict[str, Path]:
    """What a checkpoint holds beside its config and weights: tokenizer, templates, processors, pooling, licence."""
    names = [
        name
        for name in source.files()
        if any(fnmatch(name, kind) for kind in _COMPANIONS) and not any(fnmatch(name, kind) for kind in _REWRITTEN)
    ]
    subfolders = [module.folder for module in read_modules(source) or () if module.folder != "."]
    for folder in ("additional_chat_templates", *subfolders):
        names += source.files(folder)
    return dict(zip(names, source.fetch(names), strict=True))


def write_safetensors(folder: Path, tensors: Mapping[str, Tensor], progress: Progress) -> None:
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
        write_shard(folder / file, shard, progress)
        places |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(map(bytes_of, tensors.values()))}, "weight_map": places}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def write_shard(path: Path, tensors: Mapping[str, Tensor], progress: Progress) -> None:
    """The `safetensors` package would need the whole shard in memory."""
    # The format allows no gaps, so only this order aligns every tensor for readers that map the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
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
