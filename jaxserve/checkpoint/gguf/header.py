"""A GGUF file's metadata, and where its tensors lie.

`gguf.GGUFReader` is not used for this. It needs the whole file on disk, it makes arrays for every token of the
vocabulary, which takes seconds, and it follows a damaged count without end.
"""

import math
import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType

from jaxserve.checkpoint.io.source import Source
from jaxserve.checkpoint.io.stored import StoredTensor, damaged
from jaxserve.errors import CheckpointError
from jaxserve.models.config import Settings

_CHUNK, _MAX_HEADER = 4 << 20, 256 << 20
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class Entry(NamedTuple):
    name: str
    file: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """Outermost first."""
    data: StoredTensor
    """The bytes of each row."""


class Metadata(Settings):
    def __init__(self, name: str, values: Mapping[str, Any], prefix: str = "") -> None:
        super().__init__({key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}, prefix)
        self.name = name

    def get(self, key: str, default: Any = None) -> Any:
        """Unlike JSON's, these values have their own types."""
        return self._values.get(key, default)

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self.name, self._values, f"{prefix}.")

    def refuse(self, key: str, expected: str) -> CheckpointError:
        found = f"is {self.get(key)!r:.80}" if key in self else "is missing"
        remedy = "Pass a tokenizer_path." if self._prefix.startswith("tokenizer") else "Use another file."
        return CheckpointError(f"{self.name}: {self._prefix}{key} {found}, but must be {expected}. {remedy}")


def read_headers(source: Source, file: str) -> tuple[dict[str, Any], dict[str, Entry]]:
    """Of one file, or of all that belong to the same split, whose first has the metadata."""
    split = _SPLIT.fullmatch(file)
    files = [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))] if split else [file]
    source.require(files := files or [file])
    metadata: dict[str, Any] = {}
    entries: dict[str, Entry] = {}
    for number, part in enumerate(files):
        try:
            values, own = _Parser(source, part).parse()
        except OSError as error:
            raise damaged(source.folder / part, str(error)) from None
        place = (values.get("split.no", 0), values.get("split.count") or 1)
        if place != (number, len(files)):
            raise CheckpointError(
                f"{source.folder / part} has split.no {place[0]} and split.count {place[1]}, which its name does not "
                "say. Keep all parts in one folder, named like model-00001-of-00002.gguf."
            )
        metadata = metadata or values
        for entry in own:
            if entries.setdefault(entry.name, entry) is not entry:
                raise damaged(source.folder / part, f"{entry.name} is stored twice")
    return metadata, entries


class _Parser:
    def __init__(self, source: Source, file: str) -> None:
        self._source, self._file, self._path, self._size = source, file, source.folder / file, source.size(file)
        self._buffer, self._at = bytearray(), 0

    def parse(self) -> tuple[dict[str, Any], list[Entry]]:
        if (magic := self._take(4)) == b"vers":
            raise CheckpointError(f"{self._path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
        if magic != b"GGUF":
            raise damaged(self._path, "it does not start with GGUF")
        version, tensors, keys = self._unpack("IQQ")
        if version not in (2, 3):
            found = f"of version {version}" if version & 0xFFFF else "big-endian"
            raise CheckpointError(f"{self._path} is {found}. Use a little-endian GGUF file of version 2 or 3.")
        values = {self._string(): self._values(self._unpack("I")[0], 1)[0] for _ in range(keys)}
        listed: list[tuple[Any, ...]] = [(self._string(), self._shape(), *self._unpack("IQ")) for _ in range(tensors)]
        alignment = Metadata(str(self._path), values).integer("general.alignment", 32)
        start = -(-self._at // alignment) * alignment
        entries = [self._entry(name, shape, code, start + offset) for name, shape, code, offset in listed]
        end = start
        for entry in sorted(entries, key=lambda entry: entry.data.offset):
            if not end <= entry.data.offset < end + alignment:
                raise damaged(self._path, f"{entry.name} does not start where the tensor before it ends")
            if (end := entry.data.offset + entry.data.nbytes) > self._size:
                raise damaged(self._path, f"it is cut off at {self._size:,} bytes, before the end of {entry.name}")
        return values, entries

    def _entry(self, name: str, shape: tuple[int, ...], code: int, offset: int) -> Entry:
        if code not in GGML_QUANT_SIZES:
            raise CheckpointError(f"{name} in {self._path} has the unknown type {code}. Upgrade the gguf package.")
        block, size = GGML_QUANT_SIZES[kind := GGMLQuantizationType(code)]
        if not shape or not all(shape) or shape[-1] % block:
            raise damaged(self._path, f"{name} has shape {list(shape)}, which is not whole rows of {kind.name}")
        rows = (math.prod(shape[:-1]), shape[-1] // block * size)
        return Entry(name, self._file, kind, shape, StoredTensor(self._path, offset, np.dtype(np.uint8), rows))

    def _take(self, count: int) -> bytearray:
        start, self._at = self._at, self._at + count
        if self._at > (have := len(self._buffer)):
            if self._at <= min(self._size, _MAX_HEADER):
                self._buffer += self._source.read(self._file, have, min(self._at + _CHUNK, self._size) - have)
            if self._at > len(self._buffer):
                raise damaged(self._path, f"its {self._size:,} bytes do not start with a whole GGUF header")
        return self._buffer[start : self._at]

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _shape(self) -> tuple[int, ...]:
        return tuple(self._values(GGUFValueType.UINT64, *self._unpack("I"))[::-1])

    def _values(self, code: int, count: int, depth: int = 0) -> list[Any]:
        if code == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if code == GGUFValueType.ARRAY and depth < 8:
            heads = (self._unpack("IQ") for _ in range(count))
            return [self._values(inner, length, depth + 1) for inner, length in heads]
        if code not in GGUFReader.gguf_scalar_to_np:
            raise damaged(self._path, f"its metadata has a value of the unknown type {code}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(code)])
        numbers = np.frombuffer(self._take(count * dtype.itemsize), dtype)
        # By its shortest digits, a float32 setting is the 1e-05 that was meant, and not 9.99999974e-06.
        return [float(str(numbers[0]))] if count == 1 and dtype.kind == "f" else numbers.tolist()
