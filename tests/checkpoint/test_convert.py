"""What a converted checkpoint holds, and who can load it."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import tensorstore as ts
import torch
import transformers
from sentence_transformers import SentenceTransformer

import jaxserve
from jaxserve import convert
from jaxserve.checkpoint.export import orbax_writer, safetensors_writer
from jaxserve.checkpoint.io import orbax, streaming
from jaxserve.checkpoint.open import open_source, open_tensors
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.encoders import open_encoder, save_bert
from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    assert_follows_oracle,
    cpu_engine,
    edit_json,
    greedy,
    oracle_logits,
    random_prompts,
)
from tests.sharding.layouts import WIDE

STORED = Path(__file__).parent / "stored"
FORMATS = ("orbax", "safetensors")


def converted(model, output, format="orbax"):
    assert convert.main(["--model", str(model), "--output", str(output), "--format", format]) == 0
    return output


def save_tensors(folder, tensors):
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    return folder


def bits(tensors):
    return {
        name: (tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in tensors.items()
    }


def read(tensor, shape, starts, sizes):
    target = np.empty(sizes, tensor.dtype)
    for part in tensor.reads(target, shape, starts):
        part()
    return target


@pytest.fixture
def small_pieces(monkeypatch):
    """So that tiny tensors span several chunks, blocks, commits and shards."""
    monkeypatch.setattr(orbax_writer, "CHUNK_BYTES", 2048)
    monkeypatch.setattr(orbax_writer, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(safetensors_writer, "SHARD_BYTES", 50_000)


@pytest.fixture(scope="module")
def tiny_orbax(tiny, tmp_path_factory):
    return converted(tiny[0], tmp_path_factory.mktemp("converted") / "model")


def test_a_round_trip_keeps_every_bit_and_orbax_restores_the_same(tmp_path, small_pieces):
    def noise(dtype, *shape):  # Random bits, so NaNs with payloads too.
        return torch.randint(256, (int(np.prod(shape)) * dtype.itemsize,), dtype=torch.uint8).view(dtype).reshape(shape)

    torch.manual_seed(0)
    kinds = "bfloat16 float16 float32 float64 int8 uint8 int32 int64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz"
    tensors = {f"model.layers.0.{kind}": noise(getattr(torch, kind), 131, 77) for kind in kinds.split()} | {
        "model.layers.61.eh_proj.weight": noise(torch.bfloat16, 3, 61, 45),
        "patches": noise(torch.float32, 9, 3, 14, 14),
        "long": noise(torch.int32, 3001),
        "exponents": noise(torch.float8_e8m0fnu, 5, 3),
        "scale": torch.tensor(0.37),
        "scale.of_8_bits": noise(torch.float8_e4m3fn),
        "mask": torch.tensor([True, False, True]),
        "zeros": torch.zeros(70, 70),
        "negative_zeros": -torch.zeros(4),
        "empty": torch.zeros(0, 5),
    }
    source = save_tensors(tmp_path / "source", tensors)
    back = converted(converted(source, tmp_path / "orbax"), tmp_path / "back", "safetensors")

    shards = {path.name: safetensors.torch.load_file(path) for path in back.glob("*.safetensors")}
    places = json.loads((back / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(shards) > 3
    assert bits({name: shards[file][name] for name, file in places.items()}) == bits(tensors)
    assert json.loads((back / "config.json").read_text()) == json.loads((source / "config.json").read_text())
    assert not (back / "jaxserve.json").exists()

    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "orbax" / "orbax")
    as_bytes = {"exponents", "model.layers.0.float8_e4m3fnuz"}
    assert {name: (array.dtype.name, array.shape, array.tobytes()) for name, array in restored.items()} == {
        name: ("uint8" if name in as_bytes else str(dtype).removeprefix("torch."), shape, data)
        for name, (dtype, shape, data) in bits(tensors).items()
    }


@pytest.mark.parametrize("sizes", [{}, {"tp_size": 4, "ep_size": 2}], ids=str)
@pytest.mark.slow
def test_the_engine_follows_transformers_from_orbax(tmp_path, small_pieces, sizes):
    oracle = WIDE["deepseek v3"](tmp_path / "source")
    folder = converted(tmp_path / "source", tmp_path / "orbax")
    shutil.rmtree(tmp_path / "source")
    [prompt] = random_prompts([7])
    with cpu_engine(folder.rename(tmp_path / "moved #1 é"), **CRAMPED, **sizes) as engine:
        result = engine.generate(input_ids=prompt, sampling_params=greedy(1), **ALL_LOGPROBS)
    assert_follows_oracle(oracle, prompt, result)


@pytest.mark.parametrize(("family", "ep_size"), [("deepseek v2", 2), ("phi3", 1), ("internlm2", 1)])
@pytest.mark.quick_for(family=["phi3"])
def test_stacked_and_fused_tensors_load_onto_a_mesh(tmp_path, small_pieces, family, ep_size):
    oracle = WIDE[family](tmp_path / "source")
    folder = converted(tmp_path / "source", tmp_path / "orbax")
    [ids] = random_prompts([7])
    model = jaxserve.load_model(folder, device="cpu", tp_size=4, ep_size=ep_size)
    np.testing.assert_allclose(jaxserve.forward(model, [ids])[0], oracle_logits(oracle, ids), atol=1e-4, rtol=0)


def test_transformers_loads_the_safetensors(tiny, tiny_orbax, tmp_path, small_pieces):
    folder = converted(tiny_orbax, tmp_path / "back", "safetensors")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert bits(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()) == bits(tiny[1].state_dict())


def test_a_share_reads_only_its_own_chunks(tmp_path):
    def bytes_read():
        [metric] = ts.experimental_collect_matching_metrics("/tensorstore/kvstore/file/bytes_read", True)
        return metric["values"][0]["value"]

    matrix = torch.randn(2048, 2048)
    folder = converted(save_tensors(tmp_path / "source", {"w": matrix}), tmp_path / "orbax")
    tensor = open_tensors(open_source(folder))["w"]
    for starts, sizes in (((512, 0), (256, 2048)), ((0, 512), (2048, 256))):
        before = bytes_read()
        share = read(tensor, tensor.shape, starts, sizes)
        assert share.nbytes <= bytes_read() - before < 1.05 * share.nbytes
        np.testing.assert_array_equal(share, matrix[starts[0] :, starts[1] :][: sizes[0], : sizes[1]])
    flat = read(tensor, (matrix.numel(),), (2000,), (5000,))  # Begins and ends within a row.
    np.testing.assert_array_equal(flat, matrix.reshape(-1)[2000:7000])


@pytest.mark.parametrize("format", FORMATS)
def test_a_tensor_is_never_read_whole(tmp_path, monkeypatch, format):
    source = save_tensors(tmp_path / "source", {"w": torch.ones(8192, 1024)})
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 1 << 20)
    monkeypatch.setattr(orbax_writer, "BLOCK_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        converted(source, tmp_path / "output", format)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_the_other_files_come_along(tmp_path):
    save_bert(tmp_path / "bert")
    oracle = SentenceTransformer(str(tmp_path / "bert"), device="cpu")
    oracle.save(str(source := tmp_path / "source"), create_model_card=False)
    edit_json(source / "1_Pooling" / "config.json", pooling_mode="max")
    (source / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tools.jinja", "LICENSE"):
        (source / name).write_text("{{ messages }}")
    kept = {path.relative_to(source) for path in source.rglob("*.*")} - {Path("model.safetensors"), Path("config.json")}
    (source / "pytorch_model.bin").write_text("other weights")

    folder = converted(source, tmp_path / "orbax")
    assert all((folder / name).read_bytes() == (source / name).read_bytes() for name in (*kept, "LICENSE"))
    assert not (folder / "pytorch_model.bin").exists()
    want = SentenceTransformer(str(source), device="cpu").encode("a B c")
    np.testing.assert_allclose(open_encoder(folder).encode(["a B c"])[0]["embedding"], want, atol=1e-4, rtol=0)


def test_a_hub_repository_of_orbax_loads_and_converts(hub, tiny, tiny_orbax, tmp_path):  # noqa: F811
    files = {path.relative_to(tiny_orbax).as_posix(): path for path in tiny_orbax.rglob("*") if path.is_file()}
    hub.files = {name: path.read_bytes() for name, path in files.items()} | {"onnx/config.json": b"{}"}
    [ids] = random_prompts([7])
    logits = jaxserve.forward(jaxserve.load_model("org/open", device="cpu"), [ids])[0]
    np.testing.assert_allclose(logits, oracle_logits(tiny[1], ids), atol=1e-4, rtol=0)

    hub.downloads.clear()
    assert convert.main(["--model", "org/open", "--revision", "b" * 40, "--output", str(tmp_path / "copy")]) == 0
    assert {commit for commit, _ in hub.downloads} == {"b" * 40}
    assert {path.name for path in (tmp_path / "copy").iterdir()} == {path.name for path in tiny_orbax.iterdir()}


@pytest.mark.parametrize("version", range(1, orbax.FORMAT_VERSION + 1))
def test_every_format_version_still_opens(version):
    want = np.load(STORED / f"version_{version}.npz")
    model = jaxserve.load_model(STORED / f"version_{version}", device="cpu")
    np.testing.assert_allclose(jaxserve.forward(model, want["ids"][None])[0], want["logits"], atol=1e-4, rtol=0)


def test_a_checkpoint_does_not_tell_where_it_was_written(tiny_orbax):
    place = tiny_orbax.parent.name.encode()
    assert not [path for path in tiny_orbax.rglob("*") if path.is_file() and place in path.read_bytes()]


def largest(folder):
    return max((path for path in (folder / "orbax").rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def manifest(**changes):
    return lambda folder: edit_json(folder / "jaxserve.json", **changes)


DAMAGE = {
    "newer": (manifest(format_version=99), "format version 99.*Upgrade jaxserve"),
    "no version": (manifest(format_version=None), "jaxserve.json is damaged: its format_version"),
    "file outside": (manifest(files={"../config.json": 1}), "jaxserve.json is damaged: its files"),
    "unknown dtype": (manifest(tensors={"lm_head.weight": "x"}), "jaxserve.json is damaged: its tensors"),
    "other dtype": (manifest(tensors={"lm_head.weight": "int32"}), "lm_head.weight is stored as float32"),
    "unknown tensor": (manifest(tensors={"gone": "float32"}), "gone cannot be opened"),
    "no manifest": (lambda folder: (folder / "jaxserve.json").unlink(), "no jaxserve.json"),
    "file deleted": (lambda folder: largest(folder).unlink(), "has no orbax/ocdbt"),
    "file cut": (lambda folder: largest(folder).write_bytes(b"x"), "is damaged: it has 1 bytes"),
    "bit of a weight": (lambda folder: flip(largest(folder)), r"is damaged: \S+weight cannot be read"),
    "bit of the index": (lambda folder: flip(folder / "orbax" / "manifest.ocdbt"), "is damaged.*cannot be opened"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_refused_by_name(tiny_orbax, tmp_path, case):
    damage, message = DAMAGE[case]
    damage(folder := shutil.copytree(tiny_orbax, tmp_path / "model"))
    with pytest.raises(jaxserve.CheckpointError, match=message) as caught:
        jaxserve.load_model(folder, device="cpu")
    assert str(folder) in str(caught.value)


def test_loading_imports_only_what_the_format_needs(tiny, tiny_orbax):
    script = """
import sys
from jaxserve.checkpoint.open import open_tensors
from jaxserve.checkpoint.open import open_source
for folder in sys.argv[1:]:
    open_tensors(open_source(folder))
    print(sorted({"tensorstore", "orbax.checkpoint", "torch"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script, tiny[0], tiny_orbax], capture_output=True, text=True)
    assert done.stdout == "[]\n['tensorstore']\n", done.stderr


def test_arrays_in_memory_are_saved_in_order_and_as_readable_as_other_files(tmp_path):
    arrays = {"strided": np.arange(6).reshape(2, 3).T.astype(ml_dtypes.bfloat16, order="K"), "flag": np.array(True)}
    safetensors_writer.save_arrays(path := tmp_path / "model.safetensors", arrays)
    loaded = safetensors.torch.load_file(path)
    assert {name: tensor.tolist() for name, tensor in loaded.items()} == {
        "strided": [[0, 3], [1, 4], [2, 5]],
        "flag": True,
    }
    (other := tmp_path / "config.json").write_text("{}")
    assert path.stat().st_mode == other.stat().st_mode
