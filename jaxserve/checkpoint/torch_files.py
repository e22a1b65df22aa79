"""Reading what `torch.save` wrote, without PyTorch and without running anything that the file names.

The file is a zip archive: a pickle that describes the tensors, and one uncompressed entry for each storage. The few
names that such a pickle needs are answered with inert records, and any other name ends the reading.
"""

import collections
import io
import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxserve.checkpoint.safetensors import DTYPES, StoredTensor, damaged, is_shape, read_shards
from jaxserve.checkpoint.source import Source
from jaxserve.errors import CheckpointError

TORCH_SINGLE, TORCH_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_REMEDY = "Save the weights as safetensors."
_STORAGES = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Bool": "BOOL"}
_STORAGES |= {"Long": "I64", "Int": "I32", "Short": "I16", "Char": "I8", "Byte": "U8"}
_TYPES = {
    **{f"torch.{name}Storage": code for name, code in _STORAGES.items()},
    **{f"torch.{dtype.name}": code for code, dtype in DTYPES.items()},
    "torch.storage.UntypedStorage": "U8",
}
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The signature, then the lengths of the name and of the extra field.


class _View(NamedTuple):
    """A tensor as the pickle describes it. Nothing in it has been checked."""

    storage: Any
    start: Any
    shape: Any
    strides: Any
    flags: Any
    dtype: Any = None


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._path = path

    def persistent_load(self, pid: Any) -> Any:
        return pid

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so each function is made anew.
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return collections.OrderedDict
            case "torch._utils._rebuild_tensor_v2":
                return lambda data, start, shape, strides, _, __, flags=None: _View(data, start, shape, strides, flags)
            case "torch._utils._rebuild_tensor_v3":
                return lambda data, start, shape, strides, _, __, dtype, flags=None: _View(
                    data, start, shape, strides, flags, dtype
                )
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
            case known if known in _TYPES:
                return _TYPES[known]
        raise CheckpointError(
            f"{self._path} names {module}.{name}, which is no part of a plain dictionary of tensors and was not run. "
            f"{_REMEDY}"
        )


def open_torch_tensors(source: Source) -> dict[str, StoredTensor]:
    """Fetches the file or its shards. Where there is an index, it alone says what is read."""
    if not source.has(TORCH_INDEX):
        return read_torch_file(source.fetch([TORCH_SINGLE])[0])
    return read_shards(source, TORCH_INDEX, read_torch_file)


def read_torch_file(path: Path) -> dict[str, StoredTensor]:
    """Where each tensor lies in the file. No values are read."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
                )
            if start.startswith(pickle.PROTO):
                raise CheckpointError(f"{path} is a bare pickle, the format before PyTorch 1.6, not a zip. {_REMEDY}")
            with zipfile.ZipFile(file) as archive:
                return _read_archive(path, file, archive)
    except CheckpointError:
        raise
    except Exception as error:  # A broken pickle can raise almost anything.
        raise damaged(path, f"it is not what torch.save writes ({type(error).__name__}: {error})") from None


def _read_archive(path: Path, file: BinaryIO, archive: zipfile.ZipFile) -> dict[str, StoredTensor]:
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "constants.pkl" in entries:
        raise CheckpointError(f"{path} is a TorchScript program, not a dictionary of tensors. {_REMEDY}")

    def uncompressed(name: str) -> zipfile.ZipInfo:
        if entries[name].compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"{name} in {path} is compressed, which torch.save never does. {_REMEDY}")
        return entries[name]

    if "byteorder" in entries and archive.read(uncompressed("byteorder")) != b"little":
        raise CheckpointError(f"{path} is big-endian. {_REMEDY}")
    views = _Unpickler(path, archive.read(uncompressed("data.pkl"))).load()
    if not isinstance(views, dict):
        raise CheckpointError(f"{path} does not hold a dictionary of tensors. {_REMEDY}")
    tensors = {}
    for name, view in views.items():
        if not isinstance(name, str) or not isinstance(view, _View):
            raise CheckpointError(f"The entry {name!r} of {path} is not a named tensor. Save a state_dict alone.")
        _, storage_type, key, _, _ = view.storage
        entry = uncompressed(f"data/{key}")
        tensors[name] = _locate(path, name, view, DTYPES[view.dtype or storage_type], _extent(file, entry))
    return tensors


def _extent(file: BinaryIO, entry: zipfile.ZipInfo) -> range:
    """An entry's bytes. Its own header has padding that the archive's directory does not mention."""
    file.seek(entry.header_offset)
    signature, name, extra = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    begin = file.tell() + name + extra
    if signature != b"PK\x03\x04" or begin + entry.file_size > file.seek(0, io.SEEK_END):
        raise zipfile.BadZipFile(f"{entry.filename} is not where the directory says")
    return range(begin, begin + entry.file_size)


def _locate(path: Path, name: str, view: _View, dtype: np.dtype, storage: range) -> StoredTensor:
    if not is_shape(view.shape) or not all(
        type(number) is int and number >= 0 for number in (view.start, *view.strides)
    ):
        raise damaged(path, f"its entry for {name} is malformed")
    tensor = StoredTensor(path, storage.start + view.start * dtype.itemsize, dtype, tuple(view.shape))
    axes = enumerate(zip(view.shape, view.strides, strict=True))
    if tensor.nbytes and any(size > 1 and step != math.prod(view.shape[axis + 1 :]) for axis, (size, step) in axes):
        raise CheckpointError(f"{name} in {path} is a strided view, such as a transpose. Save it contiguous.")
    if view.flags and any(view.flags.values()):
        raise CheckpointError(f"{name} in {path} is a negated or conjugated view. {_REMEDY}")
    if tensor.nbytes and tensor.offset + tensor.nbytes > storage.stop:
        raise damaged(path, f"{name} runs past the end of its storage")
    return tensor
