"""Each draft's logits against its oracle's, and what the loader shares and refuses."""

import functools
import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx

from benchmarks.common.shapes import SHAPES, config_folder
from jaxserve.checkpoint.drafts import DraftCheckpoint, _is_copy
from jaxserve.checkpoint.io import streaming
from jaxserve.checkpoint.io.safetensors import read_header
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.kernels.paged import PagedBatch
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import PagedView
from jaxserve.models.layers.linear import Embedding
from jaxserve.models.layers.params import parameters
from jaxserve.sharding.mesh import Layout, Sizes
from tests.checkpoint.test_eight_bit import FP8, PROJECTION, pack, quantize_folder
from tests.fixtures import edit_json
from tests.models.drafts import DRAFTS, NEXTN, ON_PAGES_ONLY, nextn_pair, save_nextn, save_qwen_nextn
from tests.models.variants import replace_weights

ONE, PAGE, LENGTH = Sizes(), 4, 30


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return functools.cache(lambda name: DRAFTS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture
def copied(pairs, tmp_path):
    """The keywords and the folder of a copy of the checkpoint that holds the draft."""

    def copy(name):
        keywords = pairs(name).keywords
        key = "speculative_draft_model_path" if keywords["speculative_draft_model_path"] else "model_path"
        folder = Path(shutil.copytree(keywords[key], tmp_path / "copy"))
        return keywords | {key: str(folder)}, folder

    return copy


def build(keywords, sizes=ONE, load_format="auto", quantization=None, dtype="float32", fp8_cache=False):
    checkpoint = Checkpoint(keywords["model_path"], quantization=quantization)
    algorithm, path = keywords["speculative_algorithm"], keywords.get("speculative_draft_model_path")
    source = DraftCheckpoint(algorithm, checkpoint, path, load_format=load_format)
    target = checkpoint.splitter(dtype, True).build(sizes)
    return checkpoint, source, target, source.build(target, sizes, fp8_cache=fp8_cache)


def load(keywords, sizes=ONE, load_format="auto", **options):
    checkpoint, source, target, draft = build(keywords, sizes, load_format, **options)
    layout = Layout.of(sizes, jax.devices("cpu")[: sizes.tp_size])
    checkpoint.load(target, layout)
    source.load(draft, target, layout)
    return target, draft, layout


def edit_tensors(folder, change):
    if (file := folder / "pytorch_model.bin").exists():
        torch.save(change(torch.load(file)), file)
    else:
        replace_weights(folder, change(safetensors.torch.load_file(folder / "model.safetensors")))


def renamed(old, new):
    return lambda weights: {re.sub(old, new, name): tensor for name, tensor in weights.items()}


def without(pattern):
    return lambda weights: {name: tensor for name, tensor in weights.items() if not re.search(pattern, name)}


def context(start, count, layout=None):
    positions = start + jnp.arange(count)[None]
    return Context(positions, jnp.full_like(positions, LENGTH), jnp.ones_like(positions, bool), layout=layout)


@jax.jit
def first_states(target, draft, tokens):
    ctx = context(0, tokens.shape[1] - 1)
    return draft.begin(draft.features(target(target.embed(tokens[:, :-1]), ctx)), ctx)


@jax.jit
def reference_step(target, draft, ids, states):
    hidden = draft(target, ids, states, ctx := context(0, ids.shape[1])).hidden
    return draft.carried(hidden, ctx), draft.logits(target, hidden)


def reference_logits(target, draft, tokens, chain):
    ids, known = np.array([tokens[1:] + chain]), len(tokens) - 1
    states = np.pad(first_states(target, draft, np.array([tokens])), ((0, 0), (0, len(chain) + 1), (0, 0)))
    for end in range(known, known + len(chain) + 1):
        following, logits = reference_step(target, draft, ids, states[:, :-1].copy())
        states[:, end] = np.asarray(following)[:, end - 1]
    return np.asarray(logits)[0, known - 1 :]


@functools.partial(jax.jit, static_argnums=0)
def paged_step(layout, target, draft, ids, states, start, pools):
    ctx, count = context(start, ids.shape[1], layout), ids.shape[1]
    row = (jnp.array([value]) for value in (count, start + count, 0))
    batch = PagedBatch(*row, jnp.arange(1, len(pools[0]))[None], PAGE + ctx.positions[0])
    caches = [PagedView(pool, jax.tree.map(lambda array: array[None], batch)) for pool in pools]
    states, pools, _ = draft(target, ids, states, ctx, caches)
    return states[:, -1:], draft.logits(target, states[0, -1]), pools


def paged_logits(layout, state, target, draft, tokens, chain):
    pools = [
        jax.device_put(np.zeros((12, PAGE, *s.shape), s.dtype(draft.dtype)), layout.sharding("groups", None, *s.axes))
        for s in draft.cache_specs
    ]
    start, rows = 0, []
    for ids in (tokens[1:], *([token] for token in chain)):
        state, logits, pools = paged_step(layout, target, draft, np.array([ids]), np.asarray(state), start, pools)
        start += len(ids)
        rows.append(logits)
    return np.stack(rows)


def assert_matches(pair, target, draft, run=reference_logits):
    chain = pair.greedy_chain(tokens := pair.text[:LENGTH])
    got = run(target, draft, tokens, chain)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, pair.oracle_logits(tokens, chain), atol=1e-4, rtol=0)
    assert draft.target_ids(got[:-1].argmax(-1)).tolist() == chain


def assert_same_weights(got, want):
    for (path, a), (wanted, b) in zip(parameters(got), parameters(want), strict=True):
        assert path == wanted
        np.testing.assert_array_equal(a.get_value(), b.get_value())


@pytest.mark.parametrize("name", [name for name in DRAFTS if name not in ON_PAGES_ONLY])
@pytest.mark.quick_for(name=["nextn-deepseek", "eagle", "eagle3-narrow", "speculator"])
def test_a_chain_has_the_logits_of_the_oracle(name, pairs, caplog):
    target, draft, _ = load(pairs(name).keywords)
    assert_matches(pairs(name), target, draft)
    assert (draft.embed is not None) == (name == "eagle3-narrow")
    assert (draft.head is not None) == (name in ("eagle3", "eagle3-narrow", "speculator"))
    assert "not a copy" not in caplog.text


@pytest.mark.parametrize("family", ["Glm4Moe", "Glm4MoeLite", "DeepseekV32", "Qwen3_5", "Qwen3Next"])
@pytest.mark.slow
@pytest.mark.ci_for(family=["Glm4Moe", "DeepseekV32", "Qwen3_5"])
def test_so_has_a_chain_of_another_familys_nextn_layer(family, tmp_path):
    pair = (save_qwen_nextn if family.startswith("Qwen") else save_nextn)(tmp_path, family)
    assert_matches(pair, *load(pair.keywords)[:2])


SHARDED = {"nextn-deepseek": Sizes(4, 2), "nextn-hunyuan": Sizes(4), "eagle3-narrow": Sizes(4)}


@pytest.mark.parametrize("name", SHARDED)
@pytest.mark.quick_for(name=["eagle3-narrow"])
def test_so_it_has_on_pages_over_several_devices(name, pairs):
    target, draft, layout = load(pairs(name).keywords, SHARDED[name])
    states = first_states(*load(pairs(name).keywords)[:2], np.array([pairs(name).text[:LENGTH]]))
    assert_matches(pairs(name), target, draft, functools.partial(paged_logits, layout, states))
    for weight in (draft.layers[0].mlp.down.weight[...], draft.layers[0].attention.out.weight[...]):
        assert weight.addressable_data(0).size * SHARDED[name].tp_size == weight.size


def test_every_weight_of_a_draft_gets_a_gradient(pairs):
    target, draft, _ = load(pairs("eagle3-narrow").keywords)
    tokens, features = np.arange(6)[None], np.random.default_rng(0).normal(size=(1, 5, 192)).astype(np.float32)

    def loss(draft, target):
        return (
            reference_step.__wrapped__(target, draft, tokens[:, 1:], draft.begin(features, context(0, 5)))[1] ** 2
        ).mean()

    gradients = jax.tree.leaves(jax.jit(nnx.grad(loss))(draft, target))
    assert len(gradients) == len(list(parameters(draft))) - 1  # All but d2t.
    assert all(0 < np.abs(gradient).max() < np.inf for gradient in gradients)


@pytest.mark.parametrize(("name", "family"), [("nextn-deepseek", "DeepseekV3"), ("nextn-hunyuan", "HYV3")])
def test_nextn_alone_is_layer_zero_and_has_experts(name, family, pairs, copied):
    _, folder = copied(name)
    edit_tensors(folder, without(f"^(?!{NEXTN})"))
    edit_tensors(folder, renamed(f"{NEXTN}final_layernorm", "model.shared_head.norm"))
    edit_tensors(folder, renamed(NEXTN, "model.layers.0."))
    edit_json(folder / "config.json", num_hidden_layers=1, architectures=[f"{family}ForCausalLMNextN"])
    keywords = pairs(name).keywords | {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(folder)}
    assert_same_weights(load(keywords)[1], load(pairs(name).keywords)[1])


@pytest.mark.parametrize(("name", "format"), [("nextn-deepseek", "block fp8"), ("nextn-hunyuan", "fp8 by tensor")])
@pytest.mark.quick_for(name=["nextn-hunyuan"])
def test_nextn_of_a_quantized_checkpoint(name, format, copied, tmp_path):
    keywords, folder = copied(name)
    quantize_folder(folder, format, tmp_path / "floats", keep="eh_proj" if format == "block fp8" else None)
    target, draft, _ = load(keywords)
    assert draft.layers[0].mlp.down.kind == draft.layers[0].attention.out.kind == "fp8"
    assert_matches(nextn_pair(tmp_path / "floats"), target, draft)


def test_quantizing_on_load_reaches_the_draft(pairs, copied):
    _, rounded = copied("nextn-hunyuan")

    def round_to_fp8(weights):
        names = [name for name in weights if PROJECTION.match(name) and "eh_proj" not in name]
        return weights | {name: pack(weights[name], FP8, (1, 0))[2] for name in names}

    edit_tensors(rounded, round_to_fp8)
    target, draft, _ = load(pairs("nextn-hunyuan").keywords, quantization="fp8")
    assert draft.layers[0].mlp.down.kind == "fp8"
    assert_matches(nextn_pair(rounded), target, draft)
    assert load(pairs("eagle3").keywords, quantization="fp8")[1].layers[0].attention.qkv.kind == "fp8"


@pytest.mark.parametrize(("name", "layer"), [("nextn-hunyuan", NEXTN), ("eagle3", "midlayer.")])
def test_an_fp8_cache_takes_the_drafts_own_scales_or_one(name, layer, copied):
    keywords, folder = copied(name)
    scales = {f"{layer}self_attn.{'v_cache.scale' if layer == NEXTN else 'v_scale'}": torch.tensor(0.25)}
    others = {"model.layers.0.self_attn.k_scale": torch.tensor(3.0)} if layer == NEXTN else {}
    edit_tensors(folder, lambda weights: weights | scales | others)
    draft = load(keywords, fp8_cache=True)[1]
    assert draft.cache_specs[0].fp8
    assert draft.layers[0].attention.cache_scales[...].tolist() == [1, 0.25]


def test_safetensors_and_the_other_name_for_the_layer(pairs, copied):
    keywords, folder = copied("eagle3")
    weights = without("embed_tokens")(renamed("midlayer", "model.layers.0")(torch.load(folder / "pytorch_model.bin")))
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    (folder / "pytorch_model.bin").write_bytes(b"not read")
    assert_matches(pairs("eagle3"), *load(keywords)[:2])


def test_a_missing_bias_is_zero(copied):
    keywords, folder = copied("eagle")
    edit_tensors(folder, without("fc.bias"))
    assert not load(keywords)[1].fc.bias[...].any()
    edit_json(folder / "config.json", bias=False)
    assert load(keywords)[1].fc.bias is None


def test_eagle3_with_the_whole_vocabulary_shares_the_head(pairs, copied):
    keywords, folder = copied("eagle3")
    edit_json(folder / "config.json", ["draft_vocab_size"], architectures=["LlamaForCausalLMEagle3"])
    edit_tensors(folder, without("lm_head|d2t"))
    target, draft, _ = load(keywords)
    state = torch.randn(3, 64)
    normed = torch.rms_norm(state, [64], torch.load(folder / "pytorch_model.bin")["norm.weight"], 1e-3)
    want = pairs("eagle3").target.lm_head(normed).detach()
    np.testing.assert_allclose(draft.logits(target, state.numpy()), want, atol=1e-4, rtol=0)
    assert draft.head is None
    assert draft.target_ids(jnp.arange(160)).tolist() == list(range(160))


def test_a_rounded_copy_of_the_embedding_is_shared(copied, caplog):
    keywords, folder = copied("eagle3")
    edit_tensors(folder, lambda weights: weights | {"embed_tokens.weight": weights["embed_tokens.weight"].half()})
    assert load(keywords, dtype="bfloat16")[1].embed is None
    assert "not a copy" not in caplog.text


@pytest.mark.parametrize(("name", "prefix"), [("eagle", ""), ("nextn-hunyuan", NEXTN)])
def test_an_embedding_that_is_no_copy_is_reported_and_eagle_keeps_it(name, prefix, copied, caplog):
    keywords, folder = copied(name)
    key, changed = f"{prefix}embed_tokens.weight", []

    def change(weights):
        changed.append(torch.cat((weights[key][:-1], -weights[key][-1:])))
        return weights | {key: changed[0]}

    edit_tensors(folder, change)
    target, draft, _ = load(keywords)
    assert f"{key} is not a copy" in caplog.text
    if prefix:
        assert draft.embed is None
    else:
        ids, states, ctx = np.array([[159]]), jnp.ones((1, 1, 64)), context(0, 1)
        want = draft.step(changed[0].numpy()[ids], states, ctx, None).hidden
        np.testing.assert_array_equal(draft(target, ids, states, ctx)[0], want)


@pytest.mark.parametrize("row", [1, 2998])
def test_every_row_of_a_table_is_compared(row, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 700 * 8 * 4)
    layout, values = Layout.of(Sizes(2), jax.devices("cpu")[:2]), torch.randn(3000, 8)
    table = Embedding(3000, 8, "float32", std=1.0, shares=2)
    table.weight.set_value(jax.device_put(values.numpy().copy(), layout.sharding("vocab", "embed")))
    other = values.clone()
    other[row] *= 1.1
    safetensors.torch.save_file({"same": values, "other": other}, tmp_path / "tables")
    stored = read_header(tmp_path / "tables")
    assert _is_copy(stored["same"], table, layout) and not _is_copy(stored["other"], table, layout)


@pytest.mark.slow
def test_dummy_weights_need_only_configs(copied):
    keywords, folder = copied("eagle3-narrow")
    (folder / "pytorch_model.bin").unlink()
    target, draft, _ = load(keywords, load_format="dummy")
    logits = reference_logits(target, draft, list(range(LENGTH)), [1, 2, 3])
    assert 0.1 < logits.std() < 10
    assert set(draft.target_ids(jnp.arange(72)).tolist()) <= set(range(160))


@pytest.mark.parametrize("shapes", ["deepseek-v2-lite", "deepseek-v3", "hy3"])
@pytest.mark.quick_for(shapes=["deepseek-v2-lite"])
def test_nextn_builds_on_published_shapes(shapes):
    with config_folder(SHAPES[shapes] | {"num_nextn_predict_layers": 1}) as folder:
        *_, target, draft = build({"model_path": folder, "speculative_algorithm": "NEXTN"}, Sizes(8, 8), "dummy")
    assert [p.shape for _, p in parameters(draft.layers[0])] == [p.shape for _, p in parameters(target.layers[-1])]
    assert (draft.cache_specs, draft.captures) == (target.cache_specs[-1:], (len(target.layers),))
    assert draft.kernel_needs == target.kernel_needs


def layer_ids(*ids):
    return {"eagle_config": {"eagle_aux_hidden_state_layer_ids": list(ids)}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("eagle", {"hidden_size": 32}, "hidden size of 32, and the target's is 64"),
        ("eagle3", {"hidden_size": 32}, "hidden size of 32, and the target's is 64"),
        ("eagle3-narrow", {"target_hidden_size": 48}, "hidden size of 48, and the target's is 64"),
        ("eagle", {"vocab_size": 200}, "vocabulary of 200, and the target's is 160"),
        ("eagle3", {"draft_vocab_size": 161}, "at most the target's vocabulary of 160"),
        ("eagle", {"architectures": ["Qwen2ForCausalLM"]}, "its architecture is Qwen2ForCausalLM"),
        ("eagle", {"draft_vocab_size": 72}, "a draft for EAGLE3, not EAGLE\\."),
        ("eagle3", {"architectures": ["DFlashDraftModel"]}, "a draft for DFLASH, not EAGLE3"),
        ("speculator", {"eagle_aux_hidden_state_layer_ids": [2, 8]}, "rising layer numbers from 0 to 7"),
        ("speculator", {"transformer_layer_config": {"model_type": "gemma3"}}, "model_type is 'gemma3'"),
        ("dflash", {"hidden_size": 32}, "hidden size of 32, and the target's is 64"),
        ("dflash", {"num_target_layers": 36}, "made for one of 36 layers, and this has 8"),
        ("dflash", {"dflash_config": {"mask_token_id": 160}}, "mask_token_id is 160, but must be one of the target's"),
        ("dflash", {"target_layer_ids": [1, 8]}, "target_layer_ids is .* from 0 to 7"),
        ("dflash2", {"sliding_window": 3}, "at least block_size"),
        ("assistant", {"backbone_hidden_size": 8}, "hidden size of 8, and"),
        *[("eagle3", layer_ids(*ids), "rising layer") for ids in ([0, 2, 7], [-1, 2, 3], [3, 2, 5], [], "abc")],
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}, "inside eagle_config"),
        ("eagle3", {"norm_output": True}, "norm_output is True"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "eagle_config.use_aux_hidden_state"),
        ("nextn-deepseek", {"num_nextn_predict_layers": 0}, "has no NextN layer"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_without_weights(name, changes, message, copied):
    keywords, folder = copied(name)
    for file in (*folder.glob("*.bin"), *folder.glob("*.safetensors")):
        file.unlink()
    edit_json(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=f"{folder} cannot be the .* draft.*{message}"):
        build(keywords)


@pytest.mark.parametrize(
    ("target", "algorithm", "draft", "message"),
    [
        ("eagle", "EAGLE3", "eagle", "a draft for EAGLE, not EAGLE3"),
        ("eagle", "NEXTN", None, "LlamaForCausalLM, which has no NextN layer"),
        ("eagle", "EAGLE", None, "needs speculative_draft_model_path"),
        ("eagle", "MEDUSA", None, "must be NEXTN or EAGLE or EAGLE3 or DFLASH"),
        ("nextn-deepseek", "EAGLE3", "eagle3", "made for a hidden size of 64"),
        ("assistant", "NEXTN", None, "needs speculative_draft_model_path"),
        ("nextn-deepseek", "NEXTN", "nextn-hunyuan", "its architecture is HYV3ForCausalLM"),
        ("nextn-deepseek", "EAGLE", "eagle", "its architecture is LlamaForCausalLM"),
    ],
)
def test_a_draft_of_another_kind_is_refused(target, algorithm, draft, message, pairs):
    theirs = draft and pairs(draft).keywords
    path = theirs and (theirs["speculative_draft_model_path"] or theirs["model_path"])
    with pytest.raises((CheckpointError, InvalidArgumentError), match=message):
        build(pairs(target).keywords | {"speculative_algorithm": algorithm, "speculative_draft_model_path": path})


def test_a_shallow_target_and_sizes_that_divide_only_the_target_are_refused(copied):
    keywords, folder = copied("eagle3")
    config = json.loads(Path(keywords["model_path"], "config.json").read_text())
    with config_folder(config | {"num_hidden_layers": 6}) as shallow, pytest.raises(CheckpointError, match="has 6"):
        build(keywords | {"model_path": shallow})
    edit_json(folder / "config.json", num_attention_heads=6)
    with pytest.raises(InvalidArgumentError, match=r"EAGLE3 draft\. tp_size=4 does not divide the 6 attention heads"):
        build(keywords, Sizes(4))


def test_an_assistant_needs_the_caches_that_it_was_made_for(copied):
    keywords, folder = copied("assistant")
    with pytest.raises(InvalidArgumentError, match="cannot read FP8"):
        checkpoint, source, *_ = build(keywords)
        source.build(checkpoint.splitter("float32", True, True, True).build(ONE), ONE, fp8_cache=True)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"sliding_window": 99})
    with pytest.raises(CheckpointError, match=r"cache of \d heads of \d+ with a window of 99, and the target's is of"):
        build(keywords)


def with_d2t(values):
    return lambda weights: weights | {"d2t": values}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("nextn-hunyuan", without(NEXTN), "weights have no NextN layer"),
        ("nextn-hunyuan", without("final_layernorm"), f"lacks {NEXTN}final_layernorm.weight"),
        ("eagle3", with_d2t(torch.full([72], 89)), "d2t maps its token 71 to 160"),
        ("eagle3", with_d2t(torch.full([72], -1)), "d2t maps its token 0 to -1"),
        ("eagle3", with_d2t(torch.zeros(72)), "must be 72 integers"),
        ("eagle3", without("d2t"), "lacks d2t"),
        ("eagle3", without("hidden_norm"), "By its tensors it is a draft for EAGLE,"),
        ("eagle3", lambda weights: weights | {"input_norm.weight": torch.ones(192)}, "no place for input_norm"),
        ("eagle3-narrow", without("embed_tokens"), "lacks embed_tokens.weight"),
        ("eagle", lambda weights: weights | {"embed_tokens.weight": torch.ones(150, 64)}, r"has shape \[150, 64\]"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(name, change, message, copied):
    keywords, folder = copied(name)
    edit_tensors(folder, change)
    with pytest.raises(CheckpointError, match=message):
        load(keywords)
