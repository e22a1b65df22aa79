"""Files that `torch.save` wrote, read without PyTorch."""

import json
import os
import pickle
import zipfile

import pytest
import torch

from jaxserve.checkpoint.io.lazy import read_whole
from jaxserve.checkpoint.io.torch_files import read_torch_file
from jaxserve.checkpoint.open import open_source, open_tensors
from jaxserve.errors import CheckpointError


@pytest.fixture
def file(tmp_path):
    return tmp_path / "pytorch_model.bin"


def assert_holds(tensors, want):
    assert list(tensors) == list(want)
    for name, tensor in want.items():
        got = read_whole(tensors[name])
        assert (f"torch.{got.dtype}", got.shape) == (str(tensor.dtype), tensor.shape), name
        assert got.tobytes() == bytes(tensor.detach().reshape(-1).view(torch.uint8).tolist()), name


def rewrite(file, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, change(name.partition("/")[2], data))


@pytest.mark.parametrize(("protocol", "zipped"), [(2, True), (5, True), (2, False), (5, False)])
def test_types_views_and_shared_storages(file, protocol, zipped):
    base = torch.randn(6, 10) * 20
    names = "float64 float32 float16 bfloat16 float8_e4m3fn int64 int32 int16 int8 uint8 uint16 bool"
    want = {name: base.abs().to(getattr(torch, name))[1:] for name in names.split()}
    want |= {"whole": base, "tied": base, "rows": base[2:4], "reshaped": base.view(-1)[7:19].view(3, 4)}
    want |= {"scalar": base[3, 3], "one row": base[::4][1:, 2:5], "parameter": torch.nn.Parameter(base * 2)}
    torch.save(want, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_holds(read_torch_file(file), want)


def test_a_state_dict_whole_and_in_shards(file, tmp_path):
    want = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 2)).state_dict()
    torch.save(want, file)
    assert_holds(open_tensors(open_source(tmp_path)), want)
    file.unlink()
    for name, tensor in want.items():
        torch.save({name: tensor}, tmp_path / f"{name}.bin")
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {name: f"{name}.bin" for name in want}}))
    assert_holds(open_tensors(open_source(tmp_path)), want)
    index.write_text(json.dumps({"weight_map": {"0.bias": "../0.bias.bin"}}))
    with pytest.raises(CheckpointError, match="files of the checkpoint"):
        open_tensors(open_source(tmp_path))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_any_other_callable_is_refused_and_not_called(file, tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({}, file)
    data = pickle.dumps({"weight": MakesAFolder()}, protocol)
    rewrite(file, lambda name, old: data if name == "data.pkl" else old)
    with pytest.raises(CheckpointError, match=r"names \w+\.mkdir.*was not run"):
        read_torch_file(file)
    assert not (tmp_path / "made").exists()
    pickle.loads(data)
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"w": torch.ones(3, 4).T}, "w in .* is a strided view"),
        ({"w": torch.ones(3, 4)[:, :2]}, "w in .* is a strided view"),
        ({"w": torch.ones(1).expand(4)}, "w in .* is a strided view"),
        ({"w": torch.ones(3)._neg_view()}, "negated"),
        ({"w": torch.ones(3, dtype=torch.complex64)}, "names torch.ComplexFloatStorage"),
        ({"w": torch.eye(3).to_sparse()}, "names torch._utils._rebuild_sparse_tensor"),
        ({"model": {"w": torch.ones(3)}}, "'model' of .* is not a named tensor"),
        ([torch.ones(3)], "does not hold a dictionary"),
        (torch.nn.Linear(2, 2), "names torch.nn.modules.linear.Linear"),
    ],
)
def test_other_contents_are_refused_by_name(file, content, message):
    torch.save(content, file)
    with pytest.raises(CheckpointError, match=message):
        read_torch_file(file)


def older_and_cut_short(file):
    torch.save(torch.load(file), file, _use_new_zipfile_serialization=False)
    file.write_bytes(file.read_bytes()[:-1])


def replacing(entry, change):
    return lambda file: rewrite(file, lambda name, data: change(data) if name == entry else data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_bytes(pickle.dumps({})), "a pickle that torch.save did not write"),
        (lambda file: file.write_bytes(pickle.dumps(os.mkdir)), "was not run"),
        (older_and_cut_short, "its storages end at"),
        (lambda file: file.write_text("version 1"), "Git LFS pointer"),
        (lambda file: file.write_bytes(file.read_bytes()[:-200]), "is damaged"),
        (lambda file: rewrite(file, compression=zipfile.ZIP_DEFLATED), "is compressed"),
        (replacing("byteorder", lambda _: b"big"), "big-endian"),
        (replacing("data.pkl", lambda data: data[:-9]), "is damaged"),
        (replacing("data/0", lambda data: data[:-1]), "w runs past the end of its storage"),
    ],
)
def test_other_files_are_refused_by_name(file, spoil, message):
    torch.save({"w": torch.ones(3, 4)}, file)
    spoil(file)
    with pytest.raises(CheckpointError, match=message):
        read_torch_file(file)
