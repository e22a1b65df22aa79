"""Reads `modules.json`, in which a sentence-transformers model lists its parts."""

import json
from pathlib import PurePosixPath
from typing import NamedTuple

from jaxserve.checkpoint.io.source import Source, is_inside
from jaxserve.errors import CheckpointError


class Module(NamedTuple):
    kind: str
    """Such as Pooling. A class from outside sentence-transformers keeps its whole name."""
    folder: str
    """Within the checkpoint, whose own folder is "."."""


def read_modules(source: Source) -> list[Module] | None:
    """None if the checkpoint has no such file."""
    if not source.has("modules.json"):
        return None
    [path] = source.fetch(["modules.json"])
    try:
        modules = [_module(entry["type"], entry["path"]) for entry in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a list of modules ({error!r}). Download it again.") from None
    if not all(is_inside(module.folder) for module in modules):
        raise CheckpointError(f"{path} names a folder outside the checkpoint. Correct it, or download it again.")
    return modules


def _module(name: str, path: str) -> Module:
    kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
    return Module(kind, PurePosixPath(path.strip("/")).as_posix())
