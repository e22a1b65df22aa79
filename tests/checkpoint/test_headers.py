"""A damaged header of any format is refused as a checkpoint's fault, or describes bytes that the file has."""

import json
import zipfile

import gguf
import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from benchmarks.common.gguf_writer import write_gguf
from jaxserve.checkpoint.gguf import source as gguf_source
from jaxserve.checkpoint.gguf.header import read_headers
from jaxserve.checkpoint.io.lazy import read_whole
from jaxserve.checkpoint.io.safetensors import read_header
from jaxserve.checkpoint.io.source import Source
from jaxserve.checkpoint.io.torch_files import read_torch_file
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.errors import CheckpointError
from jaxserve.sharding.mesh import Sizes
from tests.checkpoint.test_gguf import CONFIGS, types
from tests.checkpoint.test_torch_files import rewrite
from tests.fixtures import randomized
from tests.values import VALUES, examples, paths_in, with_changed_bytes, with_value

ARRAYS = {"a": np.arange(64, dtype=np.float32).reshape(2, 32), "b": np.arange(4, dtype=np.int16)}


def assert_refused_or_readable(read, path):
    try:
        tensors = read(path)
    except CheckpointError as error:
        assert path.name in str(error)
        return
    data = path.read_bytes()
    for tensor in tensors.values():
        assert read_whole(tensor).tobytes() == data[tensor.offset :][: tensor.nbytes]
        assert read_whole(tensor).shape == tensor.shape


def test_any_value_in_a_safetensors_header(tmp_path):
    whole, path = safetensors.numpy.save(ARRAYS | {"empty": np.zeros((0, 2))}), tmp_path / "x.safetensors"
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])

    @examples(300)
    @given(st.sampled_from([*paths_in(header), ("empty", "shape", 1), ("b", "data_offsets", 1)]), VALUES)
    @example(("empty", "shape", 1), 2**64)
    @example(("empty", "shape"), [0] * 70)
    def holds(place, value):
        text = json.dumps(with_value(header, place, value)).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + whole[end:])
        assert_refused_or_readable(read_header, path)

    holds()


@pytest.mark.parametrize("part", ["archive", "pickle"])
def test_any_bytes_in_a_pytorch_file(tmp_path, part):
    torch.save({name: torch.tensor(array) for name, array in ARRAYS.items()}, path := tmp_path / "x.bin")
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        target = whole if part == "archive" else archive.read("x/data.pkl")

    @examples(500)
    @given(with_changed_bytes(target, len(target)))
    def holds(changed):
        path.write_bytes(changed if part == "archive" else whole)
        if part == "pickle":  # With a new checksum, which would catch every change.
            rewrite(path, lambda name, data: changed if name == "data.pkl" else data)
        assert_refused_or_readable(read_torch_file, path)

    holds()


def test_any_bytes_in_a_gguf_header(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "x.gguf", "llama")
    writer.add_array("words", ["a", "bc"])
    writer.add_array("nested", [[1], [2, 3]])
    writer.add_float32("number", 0.5)
    writer.add_custom_alignment(32)
    for name, array in ARRAYS.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    def read(path):
        return {name: entry.data for name, entry in read_headers(Source("", path.parent), path.name)[1].items()}

    assert read_whole(read(path)["a"]).tobytes() == ARRAYS["a"].tobytes()

    @examples(500)
    @given(with_changed_bytes(path.read_bytes(), read(path)["a"].offset))
    def holds(changed):
        path.write_bytes(changed)
        assert_refused_or_readable(read, path)

    holds()


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma 3", "deepseek v3"])
def test_any_value_in_gguf_metadata_builds_or_is_refused(tmp_path, monkeypatch, family):
    write_gguf(path := tmp_path / "x.gguf", randomized(CONFIGS[family]()), types("F16"))
    values, entries = read_headers(Source("", tmp_path), path.name)
    optional = ["nextn_predict_layers", "rope.scale_linear", "rope.scaling.type", "attention.sliding_window_pattern"]
    keys = sorted({*values, *(f"{values['general.architecture']}.{key}" for key in optional)})

    def build(changes):
        monkeypatch.setattr(gguf_source, "read_headers", lambda *_: (values | changes, entries))
        return Checkpoint(path).splitter("float32", True).build(Sizes())

    layers = len(build({}).layers)
    with pytest.raises(CheckpointError, match=r"x\.gguf, read as a config\.json: .*rope_theta is 0\.5"):
        build({f"{values['general.architecture']}.rope.freq_base": 0.5})

    @examples(60)
    @given(st.sampled_from(keys), VALUES)
    def holds(key, value):
        try:
            model = build({key: value})
        except CheckpointError as error:
            assert path.name in str(error)
        else:
            assert len(model.layers) == layers or key.endswith(("block_count", "nextn_predict_layers"))

    holds()
