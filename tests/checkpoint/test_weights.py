import json
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxserve
from jaxserve.checkpoint.io import safetensors as reader
from jaxserve.checkpoint.io import stored as stored_tensors
from jaxserve.checkpoint.mapping import tied
from tests.fixtures import CRAMPED, cpu_engine, edit_json, greedy, oracle_logits, save_llama

IDS = [3, 1, 4, 1, 5]
DOWN = "model.layers.1.mlp.down_proj.weight"
INDEX = "model.safetensors.index.json"


def logits_of(folder, **options):
    return np.asarray(jaxserve.forward(jaxserve.load_model(folder, device="cpu", **options), [IDS]))[0]


@pytest.fixture
def sharded(tiny, tmp_path):
    tiny[1].save_pretrained(tmp_path, max_shard_size="40KB")
    return tmp_path, tmp_path / json.loads((tmp_path / INDEX).read_text())["weight_map"][DOWN]


def rewrite(path, **changes):
    tensors = safetensors.torch.load_file(path) | changes
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)


def test_the_index_decides_and_reads_may_be_cut_anywhere(tiny, sharded, monkeypatch):
    monkeypatch.setattr(stored_tensors, "_READ_BYTES", 100)
    (sharded[0] / "model.safetensors").write_bytes(b"stray")
    rewrite(sharded[1], leftover=torch.zeros(1))
    np.testing.assert_allclose(logits_of(sharded[0]), oracle_logits(tiny[1], IDS), atol=1e-4)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_stored_dtypes(tmp_path, stored):
    oracle = save_llama(tmp_path).to(stored)
    oracle.save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", **{"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(8)})
    want = oracle_logits(type(oracle).from_pretrained(tmp_path, dtype=torch.float32), IDS)
    np.testing.assert_allclose(logits_of(tmp_path), want, atol=1e-4)
    assert 1e-4 < np.abs(logits_of(tmp_path, dtype=str(stored).removeprefix("torch.")) - want).max() < 0.3


DAMAGE = {
    "shard deleted": (lambda shard: shard.unlink(), "has no {shard}"),
    "shard cut short": (lambda shard: shard.write_bytes(shard.read_bytes()[:-9]), "{shard} is damaged: it has"),
    "shard empty": (lambda shard: shard.write_bytes(b""), "{shard} is damaged"),
    "web page": (lambda shard: shard.write_text("<html>Not found</html>"), "{shard} is damaged"),
    "LFS pointer": (lambda shard: shard.write_text("version 1\noid sha256:0\n"), "git lfs pull"),
    "tensor dropped": (lambda shard: rewrite(shard, **{DOWN: None}), f"lists {DOWN}"),
    "shape changed": (
        lambda shard: rewrite(shard, **{DOWN: torch.zeros(80, 48)}),
        rf"{DOWN} .* \[80, 48\], .* \[48, 80\]",
    ),
    "quantized": (
        lambda shard: rewrite(shard, **{DOWN: torch.zeros(48, 80).to(torch.float8_e4m3fn)}),
        f"{DOWN} is stored as float8",
    ),
    "index leaves the folder": (lambda shard: edit_json(shard.parent / INDEX, weight_map={DOWN: "../x"}), "weight_map"),
    "no index": (lambda shard: (shard.parent / INDEX).unlink(), "neither model.safetensors nor"),
    "broken config": (
        lambda shard: (shard.parent / "config.json").write_text("{"),
        "config.json cannot be read as JSON",
    ),
    "no config": (lambda shard: (shard.parent / "config.json").unlink(), "has no config.json"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_before_any_compilation(sharded, damage, compilations):
    harm, message = DAMAGE[damage]
    harm(sharded[1])
    with pytest.raises(jaxserve.CheckpointError, match=message.format(shard=sharded[1].name)):
        cpu_engine(sharded[0])
    assert not compilations


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not supported.*LlamaForCausalLM"),
        ({"architectures": None}, "architectures is missing"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope_type is 'spiral'.*llama3"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"hidden_size": "48"}, "hidden_size is '48'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method is 'hqq'"),
        ({"vocab_size": 2**30, "hidden_size": 4096}, r"needs 35,184 GB .* free. No number of such devices"),
        ({"eos_token_id": "2"}, "eos_token_id is '2'"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_config_that_cannot_be_honoured(tiny_copy, change, message):
    edit_json(tiny_copy / "config.json", **change)
    with pytest.raises(jaxserve.CheckpointError, match=message):
        cpu_engine(tiny_copy)


def test_a_tied_head_may_be_stored_twice(tmp_path):
    oracle = save_llama(tmp_path, tie_word_embeddings=True)
    rewrite(tmp_path / "model.safetensors", **{"lm_head.weight": oracle.lm_head.weight.detach()})
    assert jaxserve.load_model(tmp_path, device="cpu").head is None
    np.testing.assert_allclose(logits_of(tmp_path), oracle_logits(oracle, IDS), atol=1e-4)


@pytest.mark.parametrize(
    ("changed", "tp_size"), [(np.s_[-4:], 1), (np.s_[77, 5], 2)], ids=["the last four rows", "one value"]
)
def test_a_stored_head_that_differs_anywhere_wins_over_the_config(tmp_path, monkeypatch, changed, tp_size):
    monkeypatch.setattr(tied, "_VALUES_AT_ONCE", 48 * 7)
    head = save_llama(tmp_path, tie_word_embeddings=True).lm_head.weight.detach().clone()
    head[changed] += 1
    rewrite(tmp_path / "model.safetensors", **{"lm_head.weight": head})
    want = oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), IDS)
    model = jaxserve.load_model(tmp_path, device="cpu", tp_size=tp_size)
    np.testing.assert_allclose(jaxserve.forward(model, [IDS])[0], want, atol=1e-4)
    with pytest.raises(jaxserve.InvalidArgumentError, match=r"lm_head\.weight differs"):
        logits_of(tmp_path, json_model_override_args={"tie_word_embeddings": True})
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    assert jax.tree.structure(model) == jax.tree.structure(jaxserve.load_model(tmp_path, device="cpu", tp_size=tp_size))


def test_a_tied_table_may_be_stored_as_the_head_alone(tmp_path):
    oracle = save_llama(tmp_path, tie_word_embeddings=True)
    changes = {"lm_head.weight": oracle.lm_head.weight.detach(), "model.embed_tokens.weight": None}
    rewrite(tmp_path / "model.safetensors", **changes)
    np.testing.assert_allclose(logits_of(tmp_path), oracle_logits(oracle, IDS), atol=1e-4)


def test_a_second_save_leaves_an_index_without_shards(sharded):
    oracle = save_llama(sharded[0], rms_norm_eps=0.1)
    assert (sharded[0] / INDEX).exists() and not sharded[1].exists()
    np.testing.assert_allclose(logits_of(sharded[0]), oracle_logits(oracle, IDS), atol=1e-4)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_model_that_has_only_torch_files(tmp_path, shards):
    oracle = save_llama(tmp_path, tie_word_embeddings=True)
    (tmp_path / "model.safetensors").unlink()
    weights, index = oracle.state_dict(), tmp_path / "pytorch_model.bin.index.json"
    files = {name: f"pytorch_model-{number % shards}.bin" for number, name in enumerate(weights)}
    for file in set(files.values()):
        torch.save({name: weights[name] for name in weights if files[name] == file}, tmp_path / file)
    index.write_text(json.dumps({"weight_map": files}))
    if shards == 1:  # And an index that is left over.
        (tmp_path / "pytorch_model-0.bin").rename(tmp_path / "pytorch_model.bin")
    model = jaxserve.load_model(tmp_path, device="cpu")
    assert model.head is None
    np.testing.assert_allclose(jaxserve.forward(model, [IDS])[0], oracle_logits(oracle, IDS), atol=1e-4)
    with pytest.raises(jaxserve.InvalidArgumentError, match="is PyTorch"):
        logits_of(tmp_path, load_format="safetensors")


def test_dummy_weights_need_only_the_config(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny[0] / "config.json").read_text(), "utf-16")
    with cpu_engine(tmp_path, load_format="dummy", **CRAMPED) as engine:
        assert engine.generate(None, greedy(4), IDS)["meta_info"]["finish_reason"] == {"type": "length", "length": 4}
        assert all(np.asarray(leaf).std() > 0.01 for leaf in jax.tree.leaves(engine.model))


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.data())
def test_a_changed_header_is_refused_or_read_as_the_library_reads_it(tmp_path_factory, data):
    whole = bytearray(
        safetensors.numpy.save({"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.arange(4, dtype=np.int16)})
    )
    whole[data.draw(st.integers(0, len(whole) - 1))] = data.draw(st.sampled_from(b'\0 0124-.,"[]{}FI'))
    path = tmp_path_factory.getbasetemp() / "changed.safetensors"
    path.write_bytes(whole)
    try:
        want = safetensors.numpy.load(bytes(whole))
    except safetensors.SafetensorError:
        with pytest.raises(jaxserve.CheckpointError):
            reader.read_header(path)
    else:
        got = {name: whole[t.offset : t.offset + t.nbytes] for name, t in reader.read_header(path).items()}
        assert got == {name: tensor.tobytes() for name, tensor in want.items()}


@pytest.mark.slow
def test_loading_holds_one_parameter_at_a_time(smol_folder):
    script = f"""
import jax, psutil, jaxserve.checkpoint.load as load
jax.devices()
before = psutil.Process().memory_info().rss
sizes = [leaf.nbytes for leaf in jax.tree.leaves(load.load_model({str(smol_folder)!r}, device="cpu"))]
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024
print(peak - before - sum(sizes) - max(sizes))
"""
    # The file has 269 MB, so reading or mapping it whole would show.
    assert int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout) < 120e6
