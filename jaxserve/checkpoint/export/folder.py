"""Writes named tensors, a config and the files that go with them as a checkpoint's folder."""

import json
import shutil
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from jaxserve.checkpoint.export.output import Output
from jaxserve.checkpoint.export.safetensors_writer import write_safetensors
from jaxserve.checkpoint.io.file_names import MANIFEST, NAMED_TEMPLATES
from jaxserve.checkpoint.io.lazy import Tensor
from jaxserve.checkpoint.io.source import Source
from jaxserve.checkpoint.io.stored import DTYPES
from jaxserve.checkpoint.io.streaming import bytes_of
from jaxserve.checkpoint.sentence_modules import read_modules
from jaxserve.errors import CheckpointError
from jaxserve.progress import progress_bar

# A config's auto_map names *.py files, without which transformers cannot load it. They are copied and never run.
_COMPANIONS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py", "*.md", "LICEN[CS]E*", "NOTICE*")
_REWRITTEN = ("config.json", MANIFEST, "*.index.json")
_MODEL_FILES = ("generation_config.json", "hf_quant_config.json", "modules.json", "processor_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def export(
    output: Output, format: str, tensors: Mapping[str, Tensor], config: Mapping[str, Any], source: Source
) -> None:
    """The other files of `source` are copied."""
    files = companion_files(source)
    _check_leftovers(output, files)
    if not tensors:
        raise CheckpointError("The checkpoint holds no tensors. Download or copy it again.")
    for name, tensor in tensors.items():
        if tensor.dtype not in DTYPES.values():
            raise CheckpointError(f"{name} in {tensor.path} is {tensor.dtype}, which cannot be stored. Cast it first.")
    if format == "orbax":
        from jaxserve.checkpoint.export.orbax_writer import write_orbax as write
    else:
        write = write_safetensors
    total = sum(map(bytes_of, tensors.values()))
    # The margin is for headers, checksums and the padding of Orbax's edge chunks.
    needed = total + total // 100 + 2048 * len(tensors) + sum(path.stat().st_size for path in files.values())
    stores = {tensor.path for tensor in tensors.values()}  # Files, or Orbax's folder.
    reads = [*files.values(), *stores, *(path for store in stores for path in store.rglob("*") if path.exists())]
    reads += [source.folder / name for name in source.files() if any(fnmatch(name, kind) for kind in _REWRITTEN)]
    with (
        output.writing(needed, reads, ["config.json", *files]) as folder,
        progress_bar(total, "Writing", unit="B", unit_scale=True) as bar,
    ):
        write(folder, tensors, bar.update)
        for name, path in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        # Last, since no library loads a folder without it.
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _check_leftovers(output: Output, files: Collection[str]) -> None:
    """An older checkpoint's settings would change what the new one does, and are not ours to delete."""
    has_tokenizer = any(name.startswith(("tokenizer", "tiktoken")) for name in files)
    of_tokenizer = (*_TOKENIZER_FILES, *output.matching(f"{NAMED_TEMPLATES}/*.jinja"))
    for name in (*_MODEL_FILES, *(of_tokenizer if has_tokenizer else ())):
        if name not in files and output.holds(name):
            raise output.refuse(
                f"holds {name}, which the new checkpoint lacks and would read as its own. "
                "Remove it, or choose another folder."
            )


def companion_files(source: Source) -> dict[str, Path]:
    """What a checkpoint holds beside its config and weights: tokenizer, templates, processors, pooling, licence."""
    names = [
        name
        for name in source.files()
        if any(fnmatch(name, kind) for kind in _COMPANIONS) and not any(fnmatch(name, kind) for kind in _REWRITTEN)
    ]
    subfolders = [module.folder for module in read_modules(source) or () if module.folder != "."]
    for folder in (NAMED_TEMPLATES, *subfolders):
        names += source.files(folder)
    return dict(zip(names, source.fetch(names), strict=True))
