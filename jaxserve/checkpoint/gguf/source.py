"""A GGUF file as a checkpoint: its metadata answers for the JSON files that a folder would have."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.checkpoint.gguf.config import read_config
from jaxserve.checkpoint.gguf.header import Entry, Metadata, read_headers
from jaxserve.checkpoint.gguf.matrix import FLOATS
from jaxserve.checkpoint.gguf.vocabulary import Vocabulary
from jaxserve.checkpoint.gguf.weights import Weights
from jaxserve.checkpoint.io.source import HubSource, Source
from jaxserve.checkpoint.io.stored import damaged
from jaxserve.errors import CheckpointError, InvalidArgumentError

_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class GgufSource(Source):
    """Each part is read when it is asked for, so the model serves without the tokenizer, and the other way round."""

    is_gguf = True

    def __init__(self, name: str, files: Source, file: str) -> None:
        super().__init__(name, files.folder)
        self.commit, self._files = files.commit, files
        values, self._entries = read_headers(files, file)
        self._metadata = Metadata(name, values)
        self.vocabulary = Vocabulary(self._metadata)
        self._json = {
            "config.json": lambda: read_config(self._metadata, self._entries, self._read_numbers),
            "generation_config.json": self._generation_config,
            "tokenizer_config.json": self.vocabulary.settings,
        }
        self._read_json = functools.cache(lambda file: self._json[file]())

    def has(self, file: str) -> bool:
        return file in self._json

    def files(self, subfolder: str = ".") -> list[str]:
        return []

    def read_json(self, file: str) -> dict[str, Any]:
        self.require([file])
        return self._read_json(file)

    def embedded_tokenizer(self) -> Any:
        return self.vocabulary.backend()

    @functools.cached_property
    def weights(self) -> Weights:
        config = self.read_json("config.json")
        return Weights(self.name, self._files, self._entries, self._metadata.get("general.architecture"), config)

    def _generation_config(self) -> dict[str, Any]:
        sampling = self._metadata.under("general.sampling")
        given = {ours: sampling.get(theirs) for theirs, ours in _SAMPLING.items() if theirs in sampling}
        config = {"eos_token_id": self.vocabulary.end_ids(), **given, "do_sample": bool(given)}
        return config | ({"repetition_penalty": sampling.get("penalty_repeat")} if "penalty_repeat" in sampling else {})

    def _read_numbers(self, entry: Entry) -> list[float]:
        if entry.type not in FLOATS or len(entry.shape) != 1:
            raise damaged(entry.data.path, f"{entry.name} is not a vector of floats")
        stored = self._files.read(entry.file, entry.data.offset, entry.data.nbytes)
        return np.frombuffer(stored, FLOATS[entry.type]).astype(float).tolist()


def open_gguf(name: str, revision: str | None) -> GgufSource:
    """A local file if `name` is one, else `org/repo/file.gguf`, of which only the header is fetched for now."""
    local, steps = Path(os.path.expanduser(name)), name.split("/")
    if os.path.isfile(local):
        if revision is not None:
            raise InvalidArgumentError(
                f"revision={revision!r} applies to a hub id, and {name} is a file. Leave it out."
            )
        return GgufSource(name, Source(str(local.parent), local.parent), local.name)
    if len(steps) < 3 or name.startswith((".", "~", "/")) or ".." in steps or os.path.isdir(local.parent):
        raise CheckpointError(f"There is no file {name!r}. Pass a GGUF file's path, or org/repo/file.gguf for the hub.")
    file = "/".join(steps[2:])
    # A small file fixes the commit, so that the large one can wait until the model is known to fit.
    return GgufSource(name, HubSource("/".join(steps[:2]), revision, (".gitattributes", "README.md", file)), file)
