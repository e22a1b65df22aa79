"""Reading what `torch.save` wrote, without PyTorch and without running anything that the file names.

The file is a zip archive: a pickle that describes the tensors, and one uncompressed entry for each storage. Before
PyTorch 1.6 it was a row of pickles followed by the storages. The few names that such a pickle needs are answered with
inert records, and any other name ends the reading.
"""

import collections
import io
import math
import pickle
import pickletools
import struct
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jaxserve.checkpoint.io.stored import DTYPES, StoredTensor, damaged, is_shape
from jaxserve.errors import CheckpointError

_REMEDY = "Save the weights as safetensors."
_STORAGES = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Bool": "BOOL"}
_STORAGES |= {"Long": "I64", "Int": "I32", "Short": "I16", "Char": "I8", "Byte": "U8"}
_TYPES = {
    **{f"torch.{name}Storage": code for name, code in _STORAGES.items()},
    **{f"torch.{dtype.name}": code for code, dtype in DTYPES.items()},
    "torch.storage.UntypedStorage": "U8",
}
_MAGIC = 0x1950A86A20F9469CFC6C  # The first of the older format's pickles.
_MOST_BYTES = 64 << 20  # Of a pickle, which takes about 150 for a tensor.
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The signature, then the lengths of the name and of the extra field.


class _View(NamedTuple):
    """A tensor as the pickle describes it. Nothing in it has been checked."""

    storage: Any
    """A tag, the type, the key, the device and the size."""
    start: Any
    shape: Any
    strides: Any
    flags: Any
    dtype: Any = None


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, file: BinaryIO) -> None:
        super().__init__(file)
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


def _load(path: Path, file: BinaryIO) -> Any:
    """The next pickle. It is gone through first, since the unpickler allocates whatever size or index it is told."""
    start = file.tell()
    size = min(file.seek(0, io.SEEK_END) - file.seek(start), _MOST_BYTES)
    for operation, argument, place in pickletools.genops(head := io.BytesIO(file.read(size))):
        if operation.name.endswith("PUT") and (argument or 0) > (place or 0):
            raise pickle.UnpicklingError(f"the index {argument} at byte {place} is past all that it could have stored")
    file.seek(start + head.tell())
    head.seek(0)
    return _Unpickler(path, head).load()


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
                return _read_pickles(path, file)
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
    views = _views(path, io.BytesIO(archive.read(uncompressed("data.pkl"))))
    return {
        name: _locate(path, name, view, _extent(file, uncompressed(f"data/{view.storage[2]}")))
        for name, view in views.items()
    }


def _read_pickles(path: Path, file: BinaryIO) -> dict[str, StoredTensor]:
    file.seek(0)
    if _load(path, file) != _MAGIC:
        raise CheckpointError(f"{path} is a pickle that torch.save did not write. {_REMEDY}")
    _, system = (_load(path, file) for _ in range(2))
    if not system["little_endian"]:
        raise CheckpointError(f"{path} is big-endian. {_REMEDY}")
    views, extents = _views(path, file), {}
    if any(view.storage[5] is not None for view in views.values()):
        raise CheckpointError(f"{path} holds views of storages, as PyTorch wrote them before 0.4. {_REMEDY}")
    types = {view.storage[2]: DTYPES[view.storage[1]] for view in views.values()}
    for key in _load(path, file):  # Each storage is its number of values, and then those.
        [count] = struct.unpack("<Q", file.read(8))
        extents[key] = range(file.tell(), file.seek(count * types[key].itemsize, io.SEEK_CUR))
    if (end := file.tell()) != (size := file.seek(0, io.SEEK_END)):
        raise damaged(path, f"it has {size:,} bytes, but its storages end at {end:,}")
    return {name: _locate(path, name, view, extents[view.storage[2]]) for name, view in views.items()}


def _views(path: Path, file: BinaryIO) -> dict[str, _View]:
    views = _load(path, file)
    if not isinstance(views, dict):
        raise CheckpointError(f"{path} does not hold a dictionary of tensors. {_REMEDY}")
    for name, view in views.items():
        if not isinstance(name, str) or not isinstance(view, _View):
            raise CheckpointError(f"The entry {name!r} of {path} is not a named tensor. Save a state_dict alone.")
    return views


def _extent(file: BinaryIO, entry: zipfile.ZipInfo) -> range:
    """An entry's bytes. Its own header has padding that the archive's directory does not mention."""
    file.seek(entry.header_offset)
    signature, name, extra = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    begin = file.tell() + name + extra
    if signature != b"PK\x03\x04" or begin + entry.file_size > file.seek(0, io.SEEK_END):
        raise zipfile.BadZipFile(f"{entry.filename} is not where the directory says")
    return range(begin, begin + entry.file_size)


def _locate(path: Path, name: str, view: _View, storage: range) -> StoredTensor:
    dtype = DTYPES[view.dtype or view.storage[1]]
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
