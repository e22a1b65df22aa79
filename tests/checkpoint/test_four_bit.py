"""4-bit checkpoints. Each stored matrix was packed, and unpacked again, by its format's own library."""

import json
import logging
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from transformers.integrations.mxfp4 import _convert_moe_packed_tensors

import jaxserve
from jaxserve.kernels.quantized import as_floats
from tests.checkpoint.test_eight_bit import IDS, PROJECTION, change_tensors, compressed, kinds, logits_of, oracle_of
from tests.fixtures import P_IDS, edit_json, oracle_logits, save_llama
from tests.models import derived
from tests.sharding.layouts import WIDE

STORED = sorted((Path(__file__).parent / "stored" / "four_bit").glob("*.safetensors"))
DOWN = "model.layers.1.mlp.down_proj"


def with_stored_matrix(folder, file):
    """A Llama in which one projection is quantized. Returns the oracle, and that projection's floats."""
    tensors = safetensors.torch.load_file(file)
    oracle = save_llama(folder, hidden_size=64, intermediate_size=tensors["expected"].shape[1])
    with safetensors.safe_open(file, "pt") as stored:
        edit_json(folder / "config.json", quantization_config=json.loads(stored.metadata()["quantization_config"]))
    oracle.get_submodule(DOWN).weight.data = expected = tensors.pop("expected")
    change_tensors(folder, **{f"{DOWN}.weight": None} | {DOWN + name[1:]: value for name, value in tensors.items()})
    return oracle, expected.numpy()


@pytest.mark.parametrize("tp_size", [1, 4])
@pytest.mark.parametrize("file", STORED, ids=lambda file: file.stem)
@pytest.mark.quick_for(tp_size=[1])
def test_each_reader_decodes_what_its_library_does(file, tp_size, tmp_path, caplog):
    oracle, expected = with_stored_matrix(tmp_path, file)
    with caplog.at_level(logging.WARNING, "jaxserve"):
        model = jaxserve.load_model(tmp_path, device="cpu", tp_size=tp_size)
    down = model.layers[1].mlp.down
    got = np.asarray(as_floats(down.matrix, jnp.float32))
    expected = expected if down.order is None else expected[:, down.order[...]]
    # That library divides by a scale, where we multiply by its reciprocal.
    np.testing.assert_allclose(got, expected, rtol=3e-7 if file.stem == "compressed_nvfp4" else 0, atol=0)
    assert down.kind is not None and "expanded" not in caplog.text
    assert (down.order is not None) == (file.stem == "gptq_desc_act")
    if tp_size > 1:
        np.testing.assert_allclose(logits_of(model), oracle_logits(oracle, IDS), atol=1e-4, rtol=0)
    else:
        packed = sum(t.nbytes for name, t in safetensors.torch.load_file(file).items() if name != "expected")
        assert sum(leaf.nbytes for leaf in jax.tree.leaves(down)) < 1.1 * packed


@pytest.mark.parametrize("file", STORED, ids=lambda file: file.stem)
def test_a_missing_scale_or_zero_is_refused_by_name(file, tmp_path):
    with_stored_matrix(tmp_path, file)
    whole = safetensors.torch.load_file(tmp_path / "model.safetensors")
    needed = [
        name for name in whole if name.startswith(DOWN) and re.search("scale|absmax|zero", name) and "input" not in name
    ]
    assert needed
    for name in needed:
        change_tensors(tmp_path, **whole | {name: None})
        with pytest.raises(jaxserve.CheckpointError, match=DOWN):
            jaxserve.load_model(tmp_path, device="cpu")


def pack_folder(folder, floats, group):
    """Rewrites every projection in compressed-tensors' 4-bit layout, and `floats` as its dequantized twin."""
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    dequantized = dict(weights)
    for key in filter(PROJECTION.fullmatch, dequantized):
        groups = (matrix := weights.pop(key)).float().unflatten(1, (-1, group))
        scales = (groups.abs().amax(-1, keepdim=True) / 7).half()
        codes = (groups / scales).round()
        dequantized[key] = (codes * scales).flatten(1)
        weights[f"{key}_packed"] = pack_to_int32(codes.flatten(1).to(torch.int8), 4).contiguous()
        weights[f"{key}_scale"], weights[f"{key}_shape"] = scales[..., 0], torch.tensor(matrix.shape)
    floats.mkdir()
    (floats / "config.json").write_text((folder / "config.json").read_text())
    (folder / "model.safetensors").unlink()
    for target, tensors in ((folder, weights), (floats, dequantized)):
        safetensors.torch.save_file(tensors, target / "model.safetensors", {"format": "pt"})
    settings = compressed("int", "group", num_bits=4, group_size=group) | {"format": "pack-quantized"}
    edit_json(folder / "config.json", quantization_config=settings)


@pytest.mark.parametrize(
    ("family", "sizes"), [("deepseek v3", (4, 1)), ("deepseek v3", (4, 2)), ("internlm2", (4, 1))], ids=str
)
@pytest.mark.quick_for(family=["internlm2"])
def test_fused_projections_and_experts_on_a_mesh(family, sizes, tmp_path):
    WIDE[family](tmp_path / "packed")
    pack_folder(tmp_path / "packed", tmp_path / "floats", 4)
    model = jaxserve.load_model(tmp_path / "packed", device="cpu", tp_size=sizes[0], ep_size=sizes[1])
    want = logits_of(jaxserve.load_model(tmp_path / "floats", device="cpu"))
    np.testing.assert_allclose(logits_of(model), want, atol=1e-4, rtol=0)
    assert kinds(model)["gate_up"] == kinds(model)["down"] == "uint4"


def save_mxfp4(folder):
    """gpt-oss as it is published, with random blocks. The oracle has them as transformers decodes them."""
    oracle, packed = derived.save("GptOss", folder, hidden_size=96, intermediate_size=64), {}
    for name, stack in oracle.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            grid = (len(stack), stack.shape[2], stack.shape[1] // 32)
            blocks = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, grid, dtype=torch.uint8)
            stack.data = _convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            packed |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    change_tensors(folder, **packed)
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": floats})
    return oracle


@pytest.mark.parametrize("sizes", [(1, 1), (8, 2)], ids=str)
@pytest.mark.quick_for(sizes=[(1, 1)])
def test_mxfp4_experts_stay_packed(sizes, tmp_path):
    """Four devices split an expert's 64 neurons, and so the groups of 32."""
    oracle, layout = save_mxfp4(tmp_path), {"tp_size": sizes[0], "ep_size": sizes[1]}
    model = jaxserve.load_model(tmp_path, device="cpu", **layout)
    np.testing.assert_allclose(logits_of(model), oracle_logits(oracle, IDS), atol=1e-4, rtol=0)
    assert [kinds(model)[name] for name in ("gate_up", "down", "qkv")] == ["mxfp4", "mxfp4", None]
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(model))
    assert jaxserve.plan_memory(tmp_path, 1e10, dtype="float32", **layout)["weight_bytes"] == held


def test_mxfp4_with_a_missing_or_impossible_scale_is_refused(tmp_path):
    save_mxfp4(tmp_path)
    for scales in (None, torch.full((8, 96, 2), 255, dtype=torch.uint8)):
        change_tensors(tmp_path, **{"model.layers.1.mlp.experts.down_proj_scales": scales})
        with pytest.raises(jaxserve.CheckpointError, match=r"layers\.1\.mlp\.experts.*down_proj"):
            jaxserve.load_model(tmp_path, device="cpu")


@pytest.mark.slow
@pytest.mark.optimized
def test_smollm2_in_four_bits(smol_copy, tmp_path):
    pack_folder(smol_copy, tmp_path / "floats", 64)
    want = oracle_logits(oracle_of(tmp_path / "floats"), P_IDS)
    np.testing.assert_allclose(logits_of(jaxserve.load_model(smol_copy, device="cpu"), P_IDS), want, atol=1e-3, rtol=0)


@pytest.mark.parametrize("file", STORED, ids=lambda file: file.stem)
@pytest.mark.slow
def test_dummy_weights(file, tmp_path):
    _, expected = with_stored_matrix(tmp_path, file)
    model = jaxserve.load_model(tmp_path, device="cpu", load_format="dummy")
    assert 0.7 < as_floats(model.layers[0].mlp.down.matrix, jnp.float32).std() * expected.shape[1] ** 0.5 < 1.4
