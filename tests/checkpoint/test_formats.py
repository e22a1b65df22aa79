"""Whole models in each format: real weights, column orders, and experts that are stacked."""

import functools
import logging
import re
import shutil
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch

import jaxserve
from benchmarks import quantization
from benchmarks.common.formats import FORMATS, gptq, write_quantized
from jaxserve.kernels.experts import Sections
from jaxserve.kernels.ops import Ops
from tests.checkpoint.test_eight_bit import BLOCK, FP8, IDS, change_tensors, logits_of, oracle_of, pack
from tests.checkpoint.test_gguf import kinds
from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    P_IDS,
    assert_follows_oracle,
    cpu_engine,
    edit_json,
    greedy,
    oracle_logits,
    random_prompts,
    save_llama,
)
from tests.kernels.harness import relative_error
from tests.kernels.test_quantized import random_weight
from tests.models.variants import replace_weights, save_mixture
from tests.sharding.layouts import WIDE


@pytest.fixture(scope="module")
def smol_layer(smol_folder, tmp_path_factory):
    """SmolLM2's first layer and the start of its vocabulary. `benchmarks.quantization` runs all of it."""
    folder = tmp_path_factory.mktemp("layer")
    with safetensors.safe_open(smol_folder / "model.safetensors", "pt") as file:
        names = [name for name in file.keys() if not re.search(r"layers\.[1-9]", name)]  # noqa: SIM118
        safetensors.torch.save_file({name: file.get_slice(name)[:2048] for name in names}, folder / "model.safetensors")
    shutil.copyfile(smol_folder / "config.json", folder / "config.json")
    edit_json(folder / "config.json", num_hidden_layers=1, vocab_size=2048)
    return folder


@pytest.mark.parametrize("name", quantization.NAMES)
@pytest.mark.optimized
@pytest.mark.slow
def test_smollm2_gives_its_dequantized_logits_in_its_packed_size(name, smol_layer, tmp_path):
    path, oracle = quantization.write(name, smol_layer, tmp_path)
    model = jaxserve.load_model(path, device="cpu")
    np.testing.assert_allclose(logits_of(model, P_IDS), oracle_logits(oracle, P_IDS), atol=1e-3, rtol=0)
    stored, held = quantization.projection_bytes(path, model)
    assert 0.9 * stored < held < 1.1 * stored


def save_scattered(folder, save, seed_of):
    """GPTQ with `desc_act`. Matrices with the same seed have the same order. Returns the oracle."""

    def scatter(name, matrix):
        random = np.random.default_rng(zlib.crc32(seed_of(name).encode()))
        return gptq(matrix, order=random.permutation(matrix.shape[1]), group=8)

    save(folder / "floats")
    settings = FORMATS["GPTQ with desc_act"][0] | {"group_size": 8}
    weights = write_quantized(folder / "floats", folder / "packed", settings, scatter)
    replace_weights(folder / "floats", {name: torch.tensor(weight.copy()) for name, weight in weights.items()})
    return oracle_of(folder / "floats")


def save_deepseek(folder, **changes):
    return save_mixture(folder, "DeepseekV3", num_hidden_layers=2, q_lora_rank=24, moe_intermediate_size=32, **changes)


def by_input(name):
    """A real quantizer gives the same order to matrices that have the same input."""
    return re.sub("(gate|up|[qkv])_proj", "", name)


@pytest.mark.parametrize(
    ("save", "seed_of", "sizes", "sections"),
    [
        (WIDE["llama"], lambda name: name.replace("k_proj", "q_proj"), (4, 1), 2),
        (WIDE["phi3"], str, (2, 1), 1),
        (save_deepseek, by_input, (2, 1), 1),
        (save_deepseek, str, (4, 2), 2),
    ],
    ids=["parts", "one tensor", "experts", "experts' halves"],
)
@pytest.mark.quick_for(save=[WIDE["llama"]])
def test_desc_act_stays_packed(save, seed_of, sizes, sections, tmp_path, caplog):
    oracle = save_scattered(tmp_path, save, seed_of)
    caplog.clear()
    with caplog.at_level(logging.WARNING, "jaxserve"):
        model = jaxserve.load_model(tmp_path / "packed", device="cpu", tp_size=sizes[0], ep_size=sizes[1])
    np.testing.assert_allclose(logits_of(model), oracle_logits(oracle, IDS), atol=1e-4, rtol=0)
    mlp = model.layers[1].mlp
    assert (kinds(mlp.gate_up), kinds(mlp.down), caplog.messages) == (["uint4"] * sections, ["uint4"], [])


def test_the_engine_serves_a_gate_and_values_that_are_stored_apart(tmp_path):
    oracle, [prompt] = save_scattered(tmp_path, save_llama, str), random_prompts([5])
    with cpu_engine(tmp_path / "packed", **CRAMPED) as engine:
        assert kinds(engine.model.layers[1].mlp.gate_up) == ["uint4", "uint4"]
        assert_follows_oracle(oracle, prompt, engine.generate(None, greedy(1), prompt, **ALL_LOGPROBS))


def test_uneven_groups_expand_only_their_matrix(tmp_path, caplog):
    save_scattered(tmp_path, WIDE["llama"], by_input)
    [file], name = (tmp_path / "packed").glob("*.safetensors"), "model.layers.1.mlp.up_proj"
    tensors = safetensors.torch.load(file.read_bytes())
    groups = tensors[f"{name}.g_idx"]
    moved = int((groups == 0).nonzero()[0])
    groups[moved] = 1
    safetensors.torch.save_file(tensors, file)
    with caplog.at_level(logging.WARNING, "jaxserve"):
        gate_up = jaxserve.load_model(tmp_path / "packed", device="cpu").layers[1].mlp.gate_up
    assert kinds(gate_up) == ["uint4", None]
    assert name in caplog.text and f"{80 * 48 * 4:,} bytes" in caplog.text
    before = safetensors.torch.load_file(tmp_path / "floats" / "model.safetensors")[f"{name}.weight"].numpy()
    assert np.flatnonzero((gate_up.sections[1].weight[0] != before).any(0)).tolist() == [moved]


def test_nvfp4_with_two_shared_experts_in_the_stack(tmp_path):
    save_mixture(tmp_path / "floats", "DeepseekV3", num_hidden_layers=2, q_lora_rank=32, moe_intermediate_size=32)
    settings, pack_matrix = FORMATS["NVFP4"]
    weights = write_quantized(tmp_path / "floats", tmp_path / "packed", settings, lambda _, m: pack_matrix(m))
    down = jaxserve.load_model(tmp_path / "packed", device="cpu", tp_size=2).layers[1].mlp.down
    shared = np.concatenate(jax.jit(lambda matrix: matrix.expand(jnp.float32))(down.matrix)[-2:], 1)
    np.testing.assert_allclose(shared, weights["model.layers.1.mlp.shared_experts.down_proj.weight"], rtol=3e-7)


@pytest.mark.parametrize("halves", [1, 2])
def test_the_tuned_experts_take_sections(halves, kernel_dtype, tuning):
    (dtype, tolerance), random = kernel_dtype, np.random.default_rng(0)
    packed, floats = zip(
        *(random_weight(random, kind, 32, 4, 2 // halves, 32, 64) for kind in ("uint4", "int8")[:halves]), strict=True
    )
    orders = (np.argsort(random.random((4, 64))).astype(np.int32), None)[:halves]
    (down, float_down), x = random_weight(random, "uint4", 32, 4, 64, 32), random.normal(size=(9, 64)).astype(dtype)
    chosen, shares = np.argsort(random.random((9, 4)))[:, :2].astype(np.int32), random.random((9, 2), np.float32)
    got = jax.jit(Ops(("experts",), tuning)["experts"])(x, Sections(packed, orders), down, chosen, shares)

    first = np.take_along_axis(floats[0], np.argsort(orders[0])[:, None, None], 3)
    gate, up = np.einsum("ti,tchwi->htcw", x.astype(float), np.concatenate((first, *floats[1:]), 1)[chosen])
    want = np.einsum("tcw,tcow,tc->to", gate / (1 + np.exp(-gate)) * up, float_down[chosen], shares)
    assert relative_error(got, want) < tolerance


@pytest.mark.parametrize("rows", [16, 20])
def test_stacked_experts_in_block_fp8(rows, tmp_path):
    """As transformers saves them. Blocks of 20 rows would hold some of both gate and up."""
    oracle, changes = save_deepseek(tmp_path, stacked=True), {}
    for name, stack in oracle.model.layers[1].mlp.experts.named_parameters("model.layers.1.mlp.experts"):
        packed = map(functools.partial(pack, dtype=FP8, block=(rows, 32)), stack.detach())
        changes[name], changes[f"{name}_scale_inv"], stack.data = map(torch.stack, zip(*packed, strict=True))
    change_tensors(tmp_path, **changes)
    settings = BLOCK | {"weight_block_size": [rows, 32], "modules_to_not_convert": ["shared_experts"]}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    if rows == 20:
        with pytest.raises(jaxserve.CheckpointError, match=r"gate_up_proj_scale_inv .* no block in both gate and up"):
            jaxserve.load_model(tmp_path, device="cpu")
        return
    model = jaxserve.load_model(tmp_path, device="cpu")
    np.testing.assert_allclose(logits_of(model), oracle_logits(oracle, IDS), atol=1e-4, rtol=0)
    assert kinds(model.layers[1].mlp.gate_up) == kinds(model.layers[1].mlp.down) == ["fp8"]
