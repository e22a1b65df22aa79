"""GGUF models, against transformers running the weights that the gguf package decodes."""

import logging
import re
import struct

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from flax import nnx

import jaxserve
from benchmarks.common.gguf_writer import write_gguf
from jaxserve import convert
from jaxserve.checkpoint.gguf.config import read_config
from jaxserve.checkpoint.gguf.header import Metadata, read_headers
from jaxserve.checkpoint.io import lazy
from jaxserve.checkpoint.io.source import Source
from jaxserve.models.layers.linear import Linear
from tests.checkpoint.test_eight_bit import IDS, logits_of
from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    TINY,
    assert_follows_oracle,
    cpu_engine,
    greedy,
    oracle_logits,
    random_prompts,
    randomized,
)
from tests.models.derived import config_of
from tests.models.gemma import TEXT
from tests.models.variants import DEEPSEEK, ROPES

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
MIXTURE = (
    DEEPSEEK
    | WIDE
    | {"moe_intermediate_size": 256, "n_routed_experts": 8, "q_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 64}
    | {"rms_norm_eps": 1e-6, "rope_parameters": DEEPSEEK["rope_parameters"] | {"mscale": 0.8}}
)
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 300.0,
    "short_factor": [1.1 + 0.3 * pair for pair in range(24)],
    "long_factor": [1.7 + 2 * pair for pair in range(24)],
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(
        **TINY | WIDE | {"head_dim": 64},
        attention_bias=True,
        mlp_bias=True,
        rope_parameters={"rope_theta": 300.0, **ROPES["llama3"]},
    ),
    "phi3": lambda: transformers.Phi3Config(
        **{key: value for key, value in TINY.items() if key != "head_dim"} | WIDE,
        original_max_position_embeddings=16,
        partial_rotary_factor=0.75,
        sliding_window=9,
        rope_parameters=dict(LONGROPE),
    ),
    "gemma 3": lambda: transformers.Gemma3TextConfig(
        **TEXT | WIDE | {"num_hidden_layers": 6, "layer_types": None, "head_dim": 64, "query_pre_attn_scalar": 64}
    ),
    "mistral": lambda: config_of("Mistral", **WIDE, head_dim=32, sliding_window=None),
    "qwen2": lambda: config_of("Qwen2", **WIDE, head_dim=32, use_sliding_window=False),
    "qwen3": lambda: config_of("Qwen3", **WIDE, head_dim=64, attention_bias=False, tie_word_embeddings=True),
    "qwen3 moe": lambda: config_of("Qwen3Moe", **WIDE, head_dim=32, moe_intermediate_size=256, mlp_only_layers=[]),
    "deepseek v2": lambda: transformers.DeepseekV2Config(**MIXTURE | {"topk_method": "group_limited_greedy"}),
    "deepseek v2-lite": lambda: transformers.DeepseekV2Config(**MIXTURE | {"q_lora_rank": None}),
    "deepseek v3": lambda: transformers.DeepseekV3Config(**MIXTURE),
}


def types(usual, **by_pattern):
    return lambda name: next((kind for kind, pattern in by_pattern.items() if re.search(pattern, name)), usual)


MEDIUM = {"Q8_0": "attn_(q|k|v|kv)_b|kv_a", "Q6_K": r"attn_v\.|ffn_down|^output", "Q4_0": "attn_output"}
"""Like llama.cpp's Q4_K_M, the type varies within a fused projection."""


def saved(path, family, type_of, **options):
    write_gguf(path, oracle := randomized(CONFIGS[family]()), type_of, **options)
    return oracle


def kinds(linear):
    return [holder.kind for holder in linear.holders]


def assert_same_logits(model, oracle):
    np.testing.assert_allclose(logits_of(model), oracle_logits(oracle, IDS), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "llama.gguf"
    return path, saved(path, "llama", types("Q4_K", **MEDIUM))


@pytest.mark.parametrize("tp_size", [1, 4])
@pytest.mark.parametrize(
    ("kind", "held"),
    [("Q8_0", "int8"), ("Q4_0", "uint4"), ("Q4_K", "q4_k"), ("Q5_0", "uint5"), ("Q5_K", "q5_k"), ("Q6_K", "q6_k")],
)
def test_blocks_decode_as_the_package_does_and_stay_packed(kind, held, tp_size, tmp_path, monkeypatch):
    """Four devices cut the blocks of 256 in three places, and the groups of 32 in two."""
    monkeypatch.setattr(lazy, "_VALUES_AT_ONCE", 5000)
    sizes = {"intermediate_size": 768, "head_dim": 64} if "K" in kind else {"intermediate_size": 96}
    oracle = randomized(transformers.LlamaConfig(**TINY | WIDE | sizes))
    write_gguf(tmp_path / "x.gguf", oracle, types(kind))
    model = jaxserve.load_model(tmp_path / "x.gguf", device="cpu", tp_size=tp_size, load_format="gguf")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "x.gguf").tensors}
    down, want = model.layers[1].mlp.down, stored["blk.1.ffn_down.weight"]
    np.testing.assert_array_equal(
        jax.device_get(down.matrix).expand(jnp.float32), gguf.dequantize(want.data, want.tensor_type)
    )
    assert {module.kind for _, module in nnx.iter_graph(model) if isinstance(module, Linear)} == {held}
    if tp_size == 1:
        packed = sum(tensor.n_bytes for name, tensor in stored.items() if name.startswith("blk."))
        assert packed <= sum(leaf.nbytes for leaf in jax.tree.leaves(model.layers)) < 1.1 * packed


def test_a_mixed_file_generates_and_its_plan_is_exact(llama):
    path, oracle = llama
    with cpu_engine(path, **CRAMPED, tp_size=4) as engine:  # Each KV head is on two devices.
        [prompt] = random_prompts([7])
        assert_follows_oracle(oracle, prompt, engine.generate(None, greedy(2), prompt, **ALL_LOGPROBS))
        assert kinds(engine.model.layers[0].attention.qkv) == ["q4_k", "q6_k"]
        assert engine.get_server_info()["quantization"] == "gguf"
        held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(engine.model))
    assert jaxserve.plan_memory(path, 1e10, dtype="float32", tp_size=4)["weight_bytes"] == held


@pytest.mark.parametrize(
    ("family", "tp_size"),
    [("llama", 1), ("phi3", 4), ("gemma 3", 2), ("mistral", 1), ("qwen2", 2), ("qwen3", 1), ("qwen3 moe", 1)],
)
@pytest.mark.quick_for(family=["llama", "gemma 3"])
def test_families_with_grouped_queries(family, tp_size, tmp_path):
    rare = {"F16": r"blk.1.attn_q\.", "BF16": "1.ffn_gate", "Q5_K": r"0.attn_k\.", "Q5_0": "0.ffn_up"}
    oracle = saved(tmp_path / "x.gguf", family, types("Q4_K", **rare, **MEDIUM))
    assert_same_logits(jaxserve.load_model(tmp_path / "x.gguf", device="cpu", tp_size=tp_size), oracle)


@pytest.mark.parametrize(
    ("family", "split_kv_b", "sizes", "other", "gate_up", "fused"),
    [
        ("deepseek v3", True, (2, 1), {}, ["q4_k"], True),
        ("deepseek v3", True, (4, 2), {"Q5_1": "ffn_gate_exps"}, [None, "q4_k"], False),
        ("deepseek v2", False, (1, 1), {"Q8_0": "_b\\.|up_exps|up_shexp"}, ["q4_k", "int8"], True),
        ("deepseek v2-lite", False, (1, 1), {"Q4_0": "down_shexp"}, ["q4_k"], False),
    ],
)
@pytest.mark.quick_for(family=["deepseek v2"])
def test_deepseek(family, split_kv_b, sizes, other, gate_up, fused, tmp_path):
    type_of = types("Q4_K", **other | {kind: pattern for kind, pattern in MEDIUM.items() if kind not in other})
    oracle = saved(tmp_path / "x.gguf", family, type_of, split_kv_b=split_kv_b)
    model = jaxserve.load_model(tmp_path / "x.gguf", device="cpu", tp_size=sizes[0], ep_size=sizes[1])
    assert_same_logits(model, oracle)
    block = model.layers[1].mlp
    assert (kinds(block.gate_up), kinds(block.down), block.shared is None) == (gate_up, ["q6_k"], fused)


NO_GROUPS = {"deepseek2.expert_group_count": None, "deepseek2.expert_group_used_count": None}


@pytest.mark.parametrize(
    ("family", "experts", "used", "routing"),
    [
        ("V3", 256, 8, {"n_group": 8, "topk_group": 4}),
        ("V2", 160, 6, {"n_group": 8, "topk_group": 3, "topk_method": "group_limited_greedy"}),
        ("V2", 64, 6, {"topk_method": "greedy"}),
    ],
)
@pytest.mark.quick_for(experts=[64])
def test_a_file_without_expert_groups_routes_as_its_published_model(family, experts, used, routing, tmp_path):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 8, "n_routed_experts": experts, "num_experts_per_tok": used}
    oracle = randomized(getattr(transformers, f"Deepseek{family}Config")(**MIXTURE | sizes | routing))
    write_gguf(tmp_path / "x.gguf", oracle, types("F32"), NO_GROUPS)
    assert_same_logits(jaxserve.load_model(tmp_path / "x.gguf", device="cpu"), oracle)


def test_an_unknown_model_without_expert_groups_needs_the_override(tmp_path):
    oracle = saved(path := tmp_path / "x.gguf", "deepseek v3", types("F32"), keys=NO_GROUPS)
    for partial in ({}, {"n_group": 4}):
        with pytest.raises(jaxserve.CheckpointError, match=r"no expert_group_count.*override_args=.*n_group.*topk_gr"):
            jaxserve.load_model(path, json_model_override_args=partial)
    model = jaxserve.load_model(path, device="cpu", json_model_override_args={"n_group": 4, "topk_group": 2})
    assert_same_logits(model, oracle)


def test_draft_layers_are_left_out(tmp_path):
    saved(tmp_path / "x.gguf", "deepseek v3", types("Q8_0"), keys={"deepseek2.nextn_predict_layers": 1})
    assert len(jaxserve.load_model(tmp_path / "x.gguf", device="cpu").layers) == 1


def test_gemma_27b_scales_its_scores_as_published(llama):
    """Its config.json says 168. The file says nothing."""
    sizes = {"block_count": 62, "embedding_length": 5376, "attention.head_count": 32, "attention.key_length": 128}
    sizes |= {"feed_forward_length": 21504, "context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-6}
    keys = {"general.architecture": "gemma3"} | {f"gemma3.{key}": value for key, value in sizes.items()}
    _, entries = read_headers(Source("", llama[0].parent), llama[0].name)
    entries |= {f"blk.{layer}.attn_q.weight": entries["blk.0.attn_q.weight"] for layer in range(62)}
    assert read_config(Metadata("x", keys), entries, lambda _: [])["query_pre_attn_scalar"] == 168


def test_one_notice_says_what_expanding_costs(tmp_path, caplog):
    saved(tmp_path / "x.gguf", "llama", types("Q8_0", Q5_1="ffn_down", F16="^output"))
    with caplog.at_level(logging.WARNING, "jaxserve"):
        jaxserve.load_model(tmp_path / "x.gguf", "bfloat16", device="cpu")
    [notice] = caplog.messages
    down, embedding = 2 * 256 * 256, 160 * 256
    assert "ffn_down (Q5_1), token_embd (Q8_0) cannot" in notice
    assert f"{2 * (down + embedding):,} bytes, in place of {(24 * down + 34 * embedding) // 32:,}" in notice


def test_split_files_and_other_names(llama, tmp_path):
    saved(tmp_path / "x.gguf", "llama", types("Q4_K", **MEDIUM), tensors_each=15)
    first, second, third = sorted(tmp_path.iterdir())
    (tmp_path / "sha256-0f").symlink_to(llama[0])
    want = jaxserve.load_model(tmp_path / "sha256-0f", device="cpu")
    for part in (first, second):
        jax.tree.map(np.testing.assert_array_equal, jaxserve.load_model(part, device="cpu"), want)
    third.unlink()
    with pytest.raises(jaxserve.CheckpointError, match=f"has no {third.name}"):
        jaxserve.load_model(first)
    with pytest.raises(jaxserve.CheckpointError, match=r"split\.count 3"):
        jaxserve.load_model(first.rename(tmp_path / "alone.gguf"))


def test_the_header_reads_as_in_the_package(llama):
    values, entries = read_headers(Source("", llama[0].parent), llama[0].name)
    reader = gguf.GGUFReader(llama[0])
    assert values == pytest.approx({k: field.contents() for k, field in reader.fields.items() if "GGUF." not in k})
    assert [(e.name, e.type, e.shape[::-1], e.data.offset, e.data.nbytes) for e in entries.values()] == [
        (t.name, t.tensor_type, tuple(t.shape), t.data_offset, t.n_bytes) for t in reader.tensors
    ]


def with_type(code):
    """`output.weight` has two dimensions, and its type follows them."""

    def change(data, _):
        at = data.index(b"\x0d\0\0\0\0\0\0\0output.weight") + 8 + 13 + 4 + 16
        return data[:at] + struct.pack("<I", code) + data[at + 4 :]

    return change


def with_nan_scale(data, reader):
    at = next(tensor.data_offset for tensor in reader.tensors if tensor.name == "blk.1.ffn_up.weight")
    return data[:at] + np.float16("nan").tobytes() + data[at + 2 :]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data, _: b"", "do not start with a whole GGUF header"),
        (lambda data, _: data[:700], "do not start with a whole GGUF header"),
        (lambda data, _: data[:-100], "before the end of output.weight"),
        (lambda data, _: b"<html>" + data, "does not start with GGUF"),
        (lambda data, _: b"version https://git-lfs", "Git LFS pointer"),
        (lambda data, _: b"GGUF\1" + data[5:], "is of version 1"),
        (lambda data, _: b"GGUF\0\0\0\3" + data[8:], "is big-endian"),
        (lambda data, _: data[:16] + b"\xff" * 8 + data[24:], "is damaged"),
        (lambda data, _: data.replace(b"llama", b"mamba"), "general.architecture is 'mamba'"),
        (lambda data, _: data.replace(b"block_count", b"clock_count"), "llama.block_count is missing"),
        (lambda data, _: data.replace(b"1.ffn_norm", b"1.ssm_norm"), "holds blk.1.ssm_norm.weight"),
        (lambda data, _: data.replace(b"1.ffn_norm", b"0.ffn_norm"), "blk.0.ffn_norm.weight is stored twice"),
        (lambda data, _: data.replace(b"1.ffn_up.w", b"7.ffn_up.w"), "lacks model.layers.1.mlp.up_proj.weight"),
        (with_type(99), "has the unknown type 99"),
        (with_type(gguf.GGMLQuantizationType.I8), "is cut off"),
        (with_type(gguf.GGMLQuantizationType.Q1_0), "has the type Q1_0, which the gguf package cannot decode"),
        (with_nan_scale, "blk.1.ffn_up.weight holds NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(llama, tmp_path, change, message):
    (tmp_path / "bad.gguf").write_bytes(change(llama[0].read_bytes(), gguf.GGUFReader(llama[0])))
    with pytest.raises(jaxserve.CheckpointError, match=re.escape(message)):
        jaxserve.load_model(tmp_path / "bad.gguf", device="cpu")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.block_count", 10**9),
        ("llama.expert_count", 8),
        ("llama.logit_scale", 0.5),
        ("llama.attention.causal", False),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.scaling.type", "other"),
        ("general.type", "adapter"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused(tmp_path, key, value):
    write_gguf(tmp_path / "x.gguf", randomized(transformers.LlamaConfig(**TINY)), types("F32"), {key: value})
    with pytest.raises(jaxserve.CheckpointError, match=re.escape(f"{key} is {value!r}")):
        jaxserve.load_model(tmp_path / "x.gguf")


def test_options_that_do_not_apply_are_refused(llama, tiny, tmp_path):
    for path, options, message in (
        (llama[0], {"load_format": "safetensors"}, "is GGUF"),
        (tiny[0], {"load_format": "gguf"}, "is safetensors"),
        (llama[0], {"quantization": "fp8"}, "is already gguf"),
        (llama[0], {"revision": "main"}, "is a file"),
        (llama[0].parent, {}, "GGUF files to the path: llama.gguf"),
        (tmp_path / "missing.gguf", {}, "There is no file"),
    ):
        with pytest.raises(jaxserve.JaxserveError, match=message):
            jaxserve.load_model(path, **options)
    with pytest.raises(ValueError, match="is GGUF, whose blocks"):
        convert.main([f"--model={llama[0]}", f"--output={tmp_path / 'out'}"])
