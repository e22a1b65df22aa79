"""`forward` for research: what it shows, its gradients, adapters and steering. Against transformers and PEFT."""

import copy
import json

import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from flax import nnx

import jaxserve
from jaxserve.checkpoint.mapping.names import pieces_of
from jaxserve.models.layers.params import parameters
from tests.fixtures import edit_json, oracle_logits, random_prompts, randomize
from tests.models.variants import VARIANTS
from tests.training.adapters import ATTENTION, EVERYTHING, save_peft

IDS = np.array(random_prompts([14, 14]))
MASK = np.array([[1] * 14, [0] * 5 + [1] * 9])
INPUTS = {
    "input_ids": torch.tensor(IDS),
    "attention_mask": torch.tensor(MASK),
    "position_ids": torch.tensor(MASK.cumsum(1) - MASK),
}


def assert_close(got, want, where=MASK, tolerance=1e-4):
    want = want.detach().numpy() if isinstance(want, torch.Tensor) else want
    np.testing.assert_allclose(np.asarray(got)[where > 0], want[where > 0], atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("variant", ["llama", "deepseek v3", "gemma 3"])
@pytest.mark.quick_for(variant=["llama"])
def test_states_maps_and_gradients_match_transformers(variant, tmp_path):
    oracle, model = VARIANTS[variant](tmp_path), jaxserve.load_model(tmp_path)
    oracle.set_attn_implementation("eager")
    want = oracle(**INPUTS, output_hidden_states=True, output_attentions=True, use_cache=False)
    asked = {"return_hidden_states": True, "return_attentions": True, "return_routed_experts": "deep" in variant}
    got = jax.jit(lambda model: jaxserve.forward(model, IDS, attention_mask=MASK, **asked))(model)
    for ours, theirs in zip(got.hidden_states, want.hidden_states, strict=True):
        assert_close(ours, theirs)
    for ours, theirs in zip(got.attentions, want.attentions, strict=True):
        assert_close(ours.swapaxes(1, 2), theirs.swapaxes(1, 2))
    assert_close(model.unembed(got.hidden_states[-1], norm=False), want.logits)
    assert got.routed_experts is None or got.routed_experts.shape[:3] == (2, 14, len(model.layers))

    counted = MASK[:, 1:] * MASK[:, :-1]
    logprobs = want.logits[:, :-1].log_softmax(-1).gather(2, INPUTS["input_ids"][:, 1:, None])[..., 0]
    (logprobs * torch.tensor(counted)).sum().backward()
    total, grads = nnx.jit(nnx.value_and_grad(lambda m: jaxserve.token_logprobs(m, IDS, attention_mask=MASK).sum()))(
        model
    )
    assert total == pytest.approx((logprobs.detach().numpy() * counted).sum(), abs=1e-3)
    for param in oracle.parameters():  # transformers then writes its gradients under the checkpoint's names.
        param.data = param.grad
    oracle.save_pretrained(tmp_path / "gradients")
    stored = safetensors.torch.load_file(tmp_path / "gradients" / "model.safetensors")
    flat = dict(nnx.to_flat_state(grads))
    assert len(flat) == sum(isinstance(param, nnx.Param) for _, param in parameters(model))
    for path, grad in flat.items():
        for piece in pieces_of(model, path, grad.shape):
            theirs = stored[piece.name].numpy()
            ours = piece.view(np.asarray(grad[...])).reshape(theirs.shape)
            np.testing.assert_allclose(
                ours, theirs, atol=1e-4 * max(np.abs(theirs).max(), 1), rtol=0, err_msg=piece.name
            )


def test_an_encoders_states_and_maps(tmp_path):
    config = transformers.BertConfig(
        vocab_size=160,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=48,
        attn_implementation="eager",
    )
    oracle = randomize(transformers.BertModel(config, add_pooling_layer=False))
    oracle.save_pretrained(tmp_path)
    mask = MASK[:, ::-1].copy()
    want = oracle(torch.tensor(IDS), torch.tensor(mask), output_hidden_states=True, output_attentions=True)
    model = jaxserve.load_model(tmp_path)
    got = jaxserve.forward(model, IDS, attention_mask=mask, return_hidden_states=True, return_attentions=True)
    for ours, theirs in zip(got.hidden_states, want.hidden_states, strict=True):
        assert_close(ours, theirs, mask)
    for ours, theirs in zip(got.attentions, want.attentions, strict=True):
        assert_close(ours.swapaxes(1, 2), theirs.swapaxes(1, 2), mask)


def test_steering_is_a_hook_on_the_residual_stream(tiny):
    oracle, vectors = copy.deepcopy(tiny[1]), np.random.default_rng(0).normal(size=(2, 48)).astype(np.float32)
    where = torch.tensor(np.isin(MASK.cumsum(1) - 1, [2]) | (np.arange(14) == 13))[..., None]
    oracle.model.layers[1].register_forward_pre_hook(lambda _, args: (args[0] + where * torch.tensor(vectors[0]),))
    oracle.model.norm.register_forward_hook(lambda _, __, out: out + where * torch.tensor(vectors[1]))
    steering = {"steering": {1: vectors[0], -1: vectors[1]}, "steering_positions": [2, -1]}
    got = jaxserve.forward(jaxserve.load_model(tiny[0]), IDS, attention_mask=MASK, **steering)
    assert_close(got, oracle(**INPUTS).logits)


@pytest.mark.parametrize(
    ("variant", "targets", "settings"),
    [
        (
            "llama",
            ["k_proj", "up_proj"],
            {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 1}},
        ),
        ("deepseek v3", ATTENTION, {}),
        ("hunyuan", ATTENTION, {}),
        ("phi3", EVERYTHING, {}),
        ("Qwen3", EVERYTHING, {}),
        ("MiniMaxM2", ATTENTION, {}),
        ("Mistral3", EVERYTHING, {}),
        ("Gemma4, small", EVERYTHING, {}),
        ("gemma 3 with a tower", EVERYTHING, {}),
    ],
    ids=lambda value: value if value in list(VARIANTS) else "",
)
@pytest.mark.slow
@pytest.mark.ci_for(variant=["llama", "deepseek v3", "phi3", "gemma 3 with a tower"])
def test_adapters_go_both_ways_between_peft_and_here(variant, targets, settings, tmp_path):
    base = VARIANTS[variant](tmp_path / "base")
    model, ids = jaxserve.load_model(tmp_path / "base", disable_shared_experts_fusion=True), IDS[0].tolist()
    logits = jax.jit(lambda model, lora: jaxserve.forward(model, IDS[:1], lora=lora)[0])
    want = oracle_logits(save_peft(tmp_path / "theirs", base, targets, **settings), ids)
    assert np.abs(want - oracle_logits(base, ids)).max() > 0.1
    np.testing.assert_allclose(logits(model, jaxserve.load_lora(tmp_path / "theirs")), want, atol=1e-4)

    random = np.random.default_rng(0)
    ours = jax.tree.map(lambda leaf: random.normal(0, 0.1, leaf.shape), jaxserve.init_lora(model, 3, alpha=5))
    jaxserve.save_lora(ours, tmp_path / "ours")
    want = oracle_logits(peft.PeftModel.from_pretrained(base, tmp_path / "ours"), ids)
    np.testing.assert_allclose(logits(model, ours), want, atol=1e-4)


def test_internlm2s_interleaved_adapter_equals_merging_it(tmp_path):
    VARIANTS["internlm2"](tmp_path)
    model, random = jaxserve.load_model(tmp_path), np.random.default_rng(0)
    adapter = jax.tree.map(lambda leaf: random.normal(0, 0.1, leaf.shape), jaxserve.init_lora(model, 2))
    forward = jax.jit(jaxserve.forward)
    got, weights = forward(model, IDS, lora=adapter), safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name, module in adapter.modules.items():
        weights[f"{name}.weight"] = weights[f"{name}.weight"] + torch.tensor(module["B"] @ module["A"]).float()
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    np.testing.assert_allclose(got, forward(jaxserve.load_model(tmp_path), IDS), atol=1e-4)


@pytest.mark.parametrize(
    ("targets", "settings", "edits", "message"),
    [
        (["q_proj"], {}, {"use_dora": True}, "use_dora does not agree"),
        (["q_proj"], {"modules_to_save": ["o_proj"]}, {}, "replaces .*o_proj whole"),
        (["q_proj"], {"modules_to_save": ["norm"]}, {"modules_to_save": None}, "holds .*norm.weight, which is no"),
        (["q_proj"], {}, {"bias": "all"}, "bias"),
        (["q_proj"], {}, {"init_lora_weights": "pissa"}, "pissa"),
        (["q_proj"], {}, {"r": 8}, "has rank 4"),
    ],
    ids=str,
)
def test_what_an_adapter_holds_is_used_or_refused(tiny, tmp_path, targets, settings, edits, message):
    save_peft(tmp_path, tiny[1], targets, **settings)
    edit_json(tmp_path / "adapter_config.json", **edits)
    with pytest.raises(jaxserve.CheckpointError, match=message):
        jaxserve.forward(jaxserve.load_model(tiny[0]), IDS, lora=jaxserve.load_lora(tmp_path))


def test_a_new_adapter_changes_nothing_and_is_not_overwritten(tiny, tmp_path):
    model = jaxserve.load_model(tiny[0])
    adapter = jaxserve.init_lora(model, 2, ["v_proj", "layers.0.mlp.down_proj"])
    np.testing.assert_allclose(jaxserve.forward(model, IDS, lora=adapter), jaxserve.forward(model, IDS), atol=1e-5)
    jaxserve.save_lora(adapter, tmp_path / "a")
    with pytest.raises(ValueError, match="overwrite=True"):
        jaxserve.save_lora(adapter, tmp_path / "a")
    jaxserve.save_lora(adapter, tmp_path / "a", base_model="b", overwrite=True)
    assert len(json.loads((tmp_path / "a" / "adapter_config.json").read_text())["target_modules"]) == 3
    with pytest.raises(ValueError, match="'proj', which matches no projection"):
        jaxserve.init_lora(model, 2, ["proj"])
    for name, value in {"seed": "x", "targets": 3}.items():
        with pytest.raises(ValueError, match=f"{name} is"):
            jaxserve.init_lora(model, **{name: value})
