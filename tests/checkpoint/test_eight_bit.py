"""8-bit checkpoints, each against transformers running the dequantized weights."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from flax import nnx
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import jaxserve
from benchmarks.common.shapes import SHAPES, config_folder
from jaxserve import convert
from jaxserve.kernels.mosaic.grouped_matmul import panels_share_scales
from jaxserve.models.layers.linear import Linear
from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    P_IDS,
    TINY,
    assert_follows_oracle,
    cpu_engine,
    edit_json,
    greedy,
    oracle_logits,
    random_prompts,
    randomized,
)
from tests.models.derived import DERIVED
from tests.models.variants import VARIANTS
from tests.sharding.layouts import WIDE, keywords

FP8, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
PROJECTION = re.compile(r"model\.layers\.\d+\..*(_proj|_with_mqa|wqkv|wo|w[123])\.weight")


def compressed(kind, strategy, **more):
    weights = {"num_bits": 8, "type": kind, "strategy": strategy, "symmetric": True, **more}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "config_groups": {"g": {"weights": weights}},
    }


BLOCK = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [20, 32]}
FORMATS = {  # Settings, type, block (0 is all), and the scale's name.
    "block fp8": (BLOCK, FP8, (20, 32), "weight_scale_inv"),
    "ue8m0": (BLOCK | {"scale_fmt": "ue8m0"}, FP8, (20, 32), "weight_scale_inv"),
    "fp8 by tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, FP8, (0, 0), "weight_scale"),
    "fnuz": ({"quant_method": "fp8"}, FNUZ, (1, 0), "weight_scale"),
    "modelopt": ({"quant_algo": "FP8"}, FP8, (0, 0), "weight_scale"),
    "compressed fp8": (compressed("float", "channel"), FP8, (1, 0), "weight_scale"),
    "compressed block": (compressed("float", "block", block_structure=[16, 32]), FP8, (16, 32), "weight_scale"),
    "compressed int8": (compressed("int", "channel"), torch.int8, (1, 0), "weight_scale"),
    "w8a8_int8": ({"quant_method": "w8a8_int8"}, torch.int8, (1, 0), "weight_scale"),
    "blockwise_int8": (
        {"quant_method": "blockwise_int8", "weight_block_size": [20, 32]},
        torch.int8,
        (20, 32),
        "weight_scale_inv",
    ),
}


def pack(matrix, dtype, block, power_of_two=False):
    """Block by block, in PyTorch: the values, the scales, and what they stand for."""
    rows, columns = (size or whole for size, whole in zip(block, matrix.shape, strict=True))
    most = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    grid = [strip.split(columns, 1) for strip in matrix.float().split(rows)]
    scales = torch.tensor([[part.abs().max() / most for part in strip] for strip in grid])
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(matrix), : matrix.shape[1]]
    values = (matrix / each).clamp(-most, most)
    values = (values.round() if dtype == torch.int8 else values).to(dtype)
    return values, scales, values.float() * each


def quantize_folder(folder, name, floats, keep=None, block=None, **settings):
    """Rewrites `folder` in a format, and `floats` as its dequantized twin."""
    config, dtype, usual, scale_name = FORMATS[name]
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    dequantized = dict(weights)
    for key in [key for key in weights if PROJECTION.fullmatch(key) and not (keep and re.search(keep, key))]:
        weights[key], scales, dequantized[key] = pack(weights[key], dtype, block or usual, name == "ue8m0")
        scales = (scales.log2() + 127).to(torch.uint8) if name == "ue8m0" else scales
        weights[key.replace("weight", scale_name)] = scales.reshape(()) if usual == (0, 0) else scales
        if usual == (0, 0):
            weights[key.replace("weight", "input_scale")] = torch.tensor(0.3)
    floats.mkdir()
    (floats / "config.json").write_text((folder / "config.json").read_text())
    (folder / "model.safetensors").unlink()
    for target, tensors in ((folder, weights), (floats, dequantized)):
        safetensors.torch.save_file(tensors, target / "model.safetensors", {"format": "pt"})
    if name == "modelopt":
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    else:
        edit_json(folder / "config.json", quantization_config=config | settings)


def oracle_of(floats):
    return transformers.AutoModelForCausalLM.from_pretrained(floats, dtype=torch.float32)


[IDS] = random_prompts([20])


def logits_of(model, ids=IDS):
    return jax.jit(jaxserve.forward)(model, np.array([ids]))[0]


def kinds(model):
    return {path[-1]: m.kind for path, m in nnx.iter_graph(model.layers[-1]) if isinstance(m, Linear)}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_stays_packed_and_gives_its_dequantized_logits(name, tiny_copy, tmp_path):
    quantize_folder(tiny_copy, name, tmp_path / "floats")
    model = jaxserve.load_model(tiny_copy, device="cpu")
    np.testing.assert_allclose(logits_of(model), oracle_logits(oracle_of(tmp_path / "floats"), IDS), atol=1e-4, rtol=0)
    assert None not in kinds(model).values()


def test_whole_blocks_decode_as_transformers_decodes_them(tiny_copy, tmp_path):
    quantize_folder(tiny_copy, "block fp8", tmp_path / "floats", block=(16, 16), weight_block_size=[16, 16])
    stored, name = safetensors.torch.load_file(tiny_copy / "model.safetensors"), "model.layers.0.mlp.down_proj.weight"
    want = Fp8Dequantize(None)._dequantize_one(stored[name], stored[name + "_scale_inv"], torch.float32)
    got = jaxserve.load_model(tiny_copy, device="cpu").layers[0].mlp.down.matrix.expand(jnp.float32)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (4, 1, 1), (4, 2, 2)], ids=str)
@pytest.mark.slow
def test_deepseek_v3_in_partial_blocks_on_any_layout(sizes, tmp_path):
    WIDE["deepseek v3"](tmp_path / "fp8")
    quantize_folder(tmp_path / "fp8", "block fp8", tmp_path / "floats")
    oracle, prompts = oracle_of(tmp_path / "floats"), random_prompts([7, 3])
    with cpu_engine(tmp_path / "fp8", **CRAMPED, **keywords(*sizes)) as engine:
        for prompt, result in zip(prompts, engine.generate(None, greedy(2), prompts, **ALL_LOGPROBS), strict=True):
            assert_follows_oracle(oracle, prompt, result)
        assert [name for name, kind in kinds(engine.model).items() if kind is None] == ["kv_up", "router"]


@pytest.mark.parametrize("family", ["phi3", "internlm2"])
@pytest.mark.quick_for(family=["phi3"])
def test_fused_tensors_with_copied_kv_heads(family, tmp_path):
    WIDE[family](tmp_path / "fp8")
    quantize_folder(tmp_path / "fp8", "block fp8", tmp_path / "floats")
    model = jaxserve.load_model(tmp_path / "fp8", device="cpu", tp_size=4)
    np.testing.assert_allclose(
        logits_of(model), logits_of(jaxserve.load_model(tmp_path / "floats", device="cpu")), atol=1e-4
    )
    assert None not in kinds(model).values()


@pytest.mark.parametrize("family", DERIVED)
@pytest.mark.slow
def test_every_derived_family_converts_to_eight_bits_as_it_loads_in_them(family, tmp_path):
    DERIVED[family](tmp_path / "floats")
    flags = [f"--model={tmp_path / 'floats'}", f"--output={tmp_path / 'out'}", "--format=safetensors"]
    assert convert.main([*flags, "--quantization=fp8"]) == 0
    want = jaxserve.load_model(tmp_path / "floats", device="cpu", quantization="fp8")
    jax.tree.map(np.testing.assert_array_equal, jaxserve.load_model(tmp_path / "out", device="cpu"), want)
    assert "fp8" in kinds(want).values()


def test_the_tensors_decide_which_layers_are_quantized(tmp_path):
    for folder, listed in (("listed", ["re:.*shared_experts.*"]), ("unlisted", [])):
        VARIANTS["deepseek v3"](tmp_path / folder)
        floats = tmp_path / f"{folder} floats"
        quantize_folder(tmp_path / folder, "block fp8", floats, "shared_experts|o_proj|q_a_proj", ignored_layers=listed)
    model = jaxserve.load_model(tmp_path / "listed", device="cpu")
    np.testing.assert_allclose(logits_of(model), oracle_logits(oracle_of(floats), IDS), atol=1e-4, rtol=0)
    last = model.layers[-1]
    held = (last.attention.q_up, last.attention.out, last.attention.down, last.mlp.down, last.mlp.shared.down)
    assert [linear.kind for linear in held] == ["fp8", None, None, "fp8", None]
    assert [section.kind for section in last.attention.down.sections] == [None, "fp8"]
    with pytest.raises(jaxserve.CheckpointError, match="disable_shared_experts_fusion"):
        jaxserve.load_model(tmp_path / "unlisted")


@pytest.mark.slow
@pytest.mark.optimized
def test_smollm2_in_block_fp8(smol_copy, tmp_path):
    quantize_folder(smol_copy, "block fp8", tmp_path / "floats", block=(128, 128), weight_block_size=[128, 128])
    model = jaxserve.load_model(smol_copy, device="cpu")
    np.testing.assert_allclose(
        logits_of(model, P_IDS), oracle_logits(oracle_of(tmp_path / "floats"), P_IDS), atol=1e-3, rtol=0
    )
    stored = safetensors.torch.load_file(smol_copy / "model.safetensors")
    packed = sum(tensor.nbytes for name, tensor in stored.items() if "_proj" in name)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(model.layers)) < 1.1 * packed


def test_whole_blocks_keep_the_shared_scales_that_the_faster_product_needs(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 128, "num_hidden_layers": 1}
    randomized(transformers.LlamaConfig(**TINY | sizes)).save_pretrained(folder := tmp_path / "packed")
    quantize_folder(folder, "block fp8", tmp_path / "floats", block=(128, 128), weight_block_size=[128, 128])
    modules = nnx.iter_graph(jaxserve.load_model(folder, device="cpu"))
    assert [bool(panels_share_scales(each.matrix)) for _, each in modules if isinstance(each, Linear)] == [True] * 4


@pytest.mark.parametrize(("kind", "name"), [("fp8", "compressed fp8"), ("int8", "w8a8_int8")])
@pytest.mark.slow
def test_quantizing_while_loading(kind, name, tmp_path):
    for folder in ("plain", "packed"):
        WIDE["hunyuan"](tmp_path / folder)
    quantize_folder(tmp_path / "packed", name, tmp_path / "floats")
    model = jaxserve.load_model(tmp_path / "plain", device="cpu", quantization=kind, tp_size=2)
    np.testing.assert_allclose(logits_of(model), oracle_logits(oracle_of(tmp_path / "floats"), IDS), atol=1e-4, rtol=0)
    gradients = nnx.jit(nnx.grad(lambda model: jaxserve.forward(model, [IDS]).var()))(model)
    assert np.abs(gradients.embed.weight[...]).max() > 0 and "qkv" not in gradients.layers[0].attention
    dummy = jaxserve.load_model(tmp_path / "plain", device="cpu", quantization=kind, load_format="dummy")
    assert 0.5 < logits_of(dummy).std() < 2


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_the_compressed_tensors_package_reads_what_convert_writes_as_we_do(kind, tiny, tmp_path):
    flags = [f"--model={tiny[0]}", f"--output={tmp_path / 'out'}", "--format=safetensors", f"--quantization={kind}"]
    assert convert.main(flags) == 0
    oracle, model = oracle_of(tmp_path / "out"), jaxserve.load_model(tmp_path / "out", device="cpu")
    np.testing.assert_allclose(logits_of(model), oracle_logits(oracle, IDS), atol=1e-4, rtol=0)
    np.testing.assert_array_equal(
        model.layers[1].mlp.down.matrix.expand(jnp.float32), oracle.model.layers[1].mlp.down_proj.weight.detach()
    )
    assert set(kinds(model).values()) == {kind}
    with pytest.raises(ValueError, match="needs a decoder in floats"):
        convert.main([f"--model={tmp_path / 'out'}", f"--output={tmp_path / 'again'}", f"--quantization={kind}"])


@pytest.mark.parametrize("family", ["deepseek v2", "gemma 3 with a tower", "internlm2"])
def test_converting_to_orbax_gives_what_quantizing_on_load_does(family, tmp_path):
    WIDE[family](tmp_path / "floats")
    assert convert.main([f"--model={tmp_path / 'floats'}", f"--output={tmp_path / 'out'}", "--quantization=fp8"]) == 0
    got = jaxserve.load_model(tmp_path / "out", device="cpu", tp_size=2)
    want = jaxserve.load_model(tmp_path / "floats", device="cpu", tp_size=2, quantization="fp8")
    jax.tree.map(np.testing.assert_array_equal, got, want)
    with pytest.raises(ValueError, match="is Orbax"):
        jaxserve.load_model(tmp_path / "out", load_format="safetensors")


@pytest.mark.slow
def test_deepseek_v3_as_published_fits_sixteen_gpus():
    published = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    with config_folder(SHAPES["deepseek-v3"] | {"quantization_config": published}) as folder:
        plans = [
            jaxserve.plan_memory(folder, 85e9, kv_cache_dtype=cache, **keywords(16, 16))
            for cache in ("auto", "fp8_e4m3")
        ]
    assert 671e9 / 16 < plans[0]["weight_bytes"] < 1.1 * 671e9 / 16
    assert plans[1]["max_total_tokens"] == 2 * plans[0]["max_total_tokens"]


def change_tensors(folder, **changes):
    tensors = safetensors.torch.load_file(folder / "model.safetensors") | changes
    safetensors.torch.save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


SCALE = "model.layers.1.mlp.up_proj.weight_scale_inv"


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        (BLOCK, {SCALE: None}, "exactly one of model.layers.1.mlp.up_proj.weight_scale_inv"),
        (BLOCK, {SCALE: torch.ones(3, 2)}, "has shape [3, 2], but 80 x 48 weights in blocks of 20 x 32 need [4, 2]"),
        (BLOCK, {SCALE: torch.full((4, 2), torch.nan)}, "does not hold finite floats"),
        (BLOCK, {SCALE.replace("scale_inv", "zero_point"): torch.ones(1)}, "weight_zero_point is not zero"),
        (None, {}, "which needs scales"),
        (BLOCK | {"fmt": "e5m2"}, {}, "quantization_config.fmt is 'e5m2'"),
        (BLOCK | {"weight_block_size": [128]}, {}, "weight_block_size is [128]"),
        ({"quant_method": "awq", "version": "gemv"}, {}, "version is 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, {}, "bits is 3"),
        ({"quant_method": "gptq"}, {}, "needs scales"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}, {}, "bnb_4bit_quant_type is 'fp4'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, {}, "quant_algo is 'W4A8_AWQ'"),
        (compressed("int", "group", num_bits=4), {}, "g.weights.num_bits is 4"),
        (compressed("float", "channel", symmetric=False), {}, "symmetric is False"),
        (compressed("int", "channel", symmetric=False), {}, "weight_zero_point does not hold a zero for each scale"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_it_is_never_run_unscaled(tiny_copy, tmp_path, settings, tensors, message):
    quantize_folder(tiny_copy, "block fp8", tmp_path / "floats")
    edit_json(tiny_copy / "config.json", quantization_config=settings)
    change_tensors(tiny_copy, **tensors)
    with pytest.raises(jaxserve.CheckpointError, match=re.escape(message)):
        jaxserve.load_model(tiny_copy)


def cached_by(engine, length):
    """Each layer's entries for the first request, which gets the first pages."""
    pools = [torch.tensor(np.asarray(pool[1:])) for pool in engine._served.worker.runner.state.pools]
    return [pool.view(FP8).float().flatten(0, 1)[:length] for pool in pools]


def rounded(exact, cached, scale):
    """The cached values, once they are seen to be the nearest. At a tie, two float32 runs may round either way."""
    ours, target = cached.reshape(exact.shape), (exact / scale).clamp(-448, 448)
    assert ((ours - target).abs() <= (target.to(FP8).float() - target).abs() + 1e-4 / scale).all()
    return ours * scale


@pytest.mark.parametrize("source", ["default", "checkpoint", "file"])
def test_an_fp8_cache(source, tiny, tiny_copy, tmp_path, monkeypatch):
    """The oracle rounds its keys and values too. The second layer's scale is small enough to clip."""
    scales = {
        "default": [(1, 1), (1, 1)],
        "checkpoint": [(0.03, 0.07), (0.004, 0.004)],
        "file": [(0.05, 0.05), (0.005, 0.005)],
    }[source]
    options = {}
    if source != "default":
        stored = {"0.self_attn.k_scale": 0.03, "0.self_attn.v_proj.v_scale": 0.07, "1.self_attn.kv_scale": 0.004}
        change_tensors(tiny_copy, **{f"model.layers.{name}": torch.tensor(value) for name, value in stored.items()})
    if source == "file":
        ranks = {"0": {"0": 0.05, "1": 0.001}, "1": {"0": 0.02, "1": 0.005}}
        (tmp_path / "scales.json").write_text(
            json.dumps({"kv_cache": {"dtype": "float8_e4m3fn", "scaling_factor": ranks}})
        )
        options["quantization_param_path"] = tmp_path / "scales.json"
    with cpu_engine(tiny_copy, kv_cache_dtype="fp8_e4m3", **CRAMPED, **options) as engine:
        result = engine.generate(None, greedy(3), IDS, **ALL_LOGPROBS)
        cached = cached_by(engine, len(IDS) + 2)

    def attention(module, q, k, v, mask, **options):
        k, v = map(rounded, (k, v), cached[module.layer_idx].permute(2, 1, 0, 3), scales[module.layer_idx])
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(
            1, 2
        ), None

    monkeypatch.setitem(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attention)
    assert_follows_oracle(tiny[1], IDS, result)


def test_an_fp8_cache_of_latents(tmp_path, monkeypatch):
    oracle = VARIANTS["deepseek v2-lite"](tmp_path)
    change_tensors(tmp_path, **{f"model.layers.{n}.self_attn.k_scale": torch.tensor(0.03) for n in range(3)})
    with cpu_engine(tmp_path, kv_cache_dtype="fp8_e4m3", **CRAMPED) as engine:
        result = engine.generate(None, greedy(3), IDS, **ALL_LOGPROBS)
        cached = cached_by(engine, len(IDS) + 2)
    latents = [entries[:, :32] for entries in cached]
    rope_keys = [entries[:, 32:].unflatten(1, (2, 8)).mT for entries in cached]  # From halves to neighbours.
    for layer in oracle.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda *given: rounded(given[2], latents.pop(0), 0.03))
    module = transformers.models.deepseek_v2.modeling_deepseek_v2
    rotate = module.apply_rotary_emb

    def rotate_and_round(*arguments):
        q, k = rotate(*arguments)
        return q, rounded(k, rope_keys.pop(0), 0.03)

    monkeypatch.setattr(module, "apply_rotary_emb", rotate_and_round)
    assert_follows_oracle(oracle, IDS, result)
    assert not latents and not rope_keys


@pytest.mark.parametrize("family", WIDE)
def test_every_family_loads_in_eight_bits(family, tmp_path):
    WIDE[family](tmp_path)
    with cpu_engine(tmp_path, quantization="fp8", kv_cache_dtype="fp8_e4m3", **CRAMPED) as engine:
        assert "fp8" in kinds(engine.model).values()
        assert engine.model.layers[0].attention.cache_scales[...].tolist() == [1, 1]
