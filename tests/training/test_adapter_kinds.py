"""Every kind of adapter that PEFT saves gives PEFT's logits: as a function, served, saved again and merged."""

import copy
import json

import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import jaxserve
from jaxserve.engine import startup
from jaxserve.kernels.ops import Ops
from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    assert_follows_oracle,
    cpu_engine,
    greedy,
    logprobs_of,
    oracle_logits,
    random_prompts,
)
from tests.models.test_towers import PROMPTS, run
from tests.models.towers import READERS
from tests.models.variants import VARIANTS
from tests.sharding.layouts import keywords
from tests.training.adapters import ATTENTION, save_peft

[PROMPT] = random_prompts([13])
STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TIED = "llama, tied and with biases"
KINDS = {
    "DoRA and tables": ("llama", ["embed_tokens", "lm_head", "k_proj", "v_proj", "down_proj"], {"use_dora": True}),
    "saved modules": (TIED, ["up_proj"], {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    "tied embeddings": (TIED, ["embed_tokens"], {}),
    "DoRA on MLA": ("deepseek v3", ATTENTION, {"use_dora": True}),
    "experts beside shared ones": ("deepseek v3", ["o_proj"], STACKS),
    "all-linear on a mixture": ("Qwen3Moe", "all-linear", {}),
    "interleaved experts": ("GptOss", ["q_proj"], STACKS),
}
LAYOUTS = {"DoRA and tables": (2,), "all-linear on a mixture": (4, 2, 2)}


def adapted(kind, folder):
    name, targets, settings = KINDS[kind]
    base = VARIANTS[name](folder / "base")
    return base, save_peft(folder / "adapter", base, targets, **settings)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.quick_for(kind=["DoRA and tables", "all-linear on a mixture"])
def test_as_a_function_saved_again_and_merged(kind, tmp_path):
    base, oracle = adapted(kind, tmp_path)
    model, adapter = jaxserve.load_model(tmp_path / "base", device="cpu"), jaxserve.load_lora(tmp_path / "adapter")
    want = oracle_logits(oracle, PROMPT)
    assert np.abs(want - oracle_logits(base, PROMPT)).max() > 0.1
    got = jax.jit(lambda model, adapter: jaxserve.forward(model, [PROMPT], lora=adapter))(model, adapter)
    np.testing.assert_allclose(got[0], want, atol=1e-4, rtol=0)

    jaxserve.save_lora(adapter, tmp_path / "again")
    jaxserve.save_model(model, tmp_path / "merged", lora=adapter)
    again = peft.PeftModel.from_pretrained(base, tmp_path / "again")
    for each in (again, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        np.testing.assert_allclose(oracle_logits(each, PROMPT), want, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("tied embeddings", "interleaved experts")])
def test_served_beside_a_plain_adapter_and_none(kind, tmp_path):
    base, oracle = adapted(kind, tmp_path)
    oracles = {"plain": save_peft(tmp_path / "plain", base, ["o_proj"], 1, r=9), None: base, "adapter": oracle}
    with cpu_engine(tmp_path / "base", **CRAMPED, **keywords(*LAYOUTS.get(kind, (1,)))) as engine:
        for name in ("plain", "adapter"):
            engine.load_lora_adapter(name, tmp_path / name)
        results = engine.generate(
            None, greedy(3), [PROMPT] * 3, lora_path=[*oracles], return_logits=[0], **ALL_LOGPROBS
        )
        for model, result in zip(oracles.values(), results, strict=True):
            assert_follows_oracle(model, PROMPT, result)
            np.testing.assert_allclose(result["meta_info"]["logits"][0], oracle_logits(model, PROMPT)[0], atol=1e-4)
        if "DoRA" in kind:
            with pytest.raises(jaxserve.InvalidArgumentError, match="adapter was computed from the present weights"):
                engine.update_weights_from_tensor(engine.model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DoRA and tables", "all-linear on a mixture"])
def test_gradients_are_pefts(kind, tmp_path):
    _, oracle = adapted(kind, tmp_path)
    model, adapter = jaxserve.load_model(tmp_path / "base", device="cpu"), jaxserve.load_lora(tmp_path / "adapter")
    got = jax.jit(jax.grad(lambda lora, model: -jaxserve.token_logprobs(model, [PROMPT], lora=lora).mean()))(
        adapter, model
    )
    oracle(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss.backward()
    for tensor in (each for each in oracle.parameters() if each.grad is not None):
        tensor.data = tensor.grad
    oracle.save_pretrained(tmp_path / "gradients")
    for name, module in jaxserve.load_lora(tmp_path / "gradients").modules.items():
        for key in module.keys() - {"base"}:
            np.testing.assert_allclose(got.modules[name][key], module[key], atol=2e-5, rtol=1e-3, err_msg=name)


def test_a_module_for_each_expert_equals_merging_it(tmp_path):
    """PEFT wrote these while transformers had a module for each expert."""
    VARIANTS["Mixtral"](tmp_path)
    weights, tensors = safetensors.torch.load_file(tmp_path / "model.safetensors"), {}
    model, own = jaxserve.load_model(tmp_path, device="cpu"), tmp_path / "adapter"
    for name in (name for name in weights if name.endswith(("w3.weight", "w2.weight"))):
        a, b = 0.1 * torch.randn(2, weights[name].shape[1]), torch.randn(len(weights[name]), 2)
        weights[name] += 1.5 * b @ a
        tensors |= {f"base_model.model.{name[:-7]}.lora_{key}.weight": each for key, each in (("A", a), ("B", b))}
    own.mkdir()
    safetensors.torch.save_file(tensors, own / "adapter_model.safetensors")
    (own / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 3}))
    got = jax.jit(jaxserve.forward)(model, np.array([PROMPT]), lora=jaxserve.load_lora(own))
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    want = oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), PROMPT)
    np.testing.assert_allclose(got[0], want, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3-VL", "Idefics3"])
def test_a_tower_is_adapted_for_its_own_requests_and_an_idle_one_is_dropped(name, tmp_path):
    plain = READERS[name](tmp_path / "base")
    changed = plain._replace(oracle=save_peft(tmp_path / "adapter", plain.oracle, "all-linear"))
    with cpu_engine(tmp_path / "base", **CRAMPED, lora_paths={"own": tmp_path / "adapter"}) as engine:
        run(engine, changed, PROMPTS[:1], lora_path="own")
        run(engine, plain, PROMPTS[:1])
    peft.get_peft_model(plain.oracle, peft.LoraConfig(target_modules="all-linear")).save_pretrained(tmp_path / "fresh")
    kept = jaxserve.load_lora(tmp_path / "fresh").modules
    assert kept and all(".layers." in module and "vision" not in module for module in kept)


@pytest.mark.slow
def test_dora_and_experts_over_quantized_weights_on_the_kernels(tmp_path, interpreter, tuning, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")
    monkeypatch.setattr(startup, "choose_ops", lambda *_, **__: Ops(("experts",), tuning))
    base, _ = adapted("all-linear on a mixture", tmp_path)
    dora = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules=["v_proj"], use_dora=True))
    dora.save_pretrained(tmp_path / "dora")
    with cpu_engine(tmp_path / "base", **CRAMPED, quantization="int8") as engine:
        for name in ("dora", "adapter"):
            engine.load_lora_adapter(name, tmp_path / name)
        ids, model = PROMPT[:4], engine.model
        got = map(
            logprobs_of, engine.generate(None, greedy(0), [ids] * 2, lora_path=["dora", "adapter"], **ALL_LOGPROBS)
        )
    want = jax.jit(jaxserve.token_logprobs)(model, np.array([ids]), lora=jaxserve.load_lora(tmp_path / "adapter"))
    # A new DoRA adapter changes only as much as quantizing has changed the lengths of the rows.
    np.testing.assert_allclose(next(got), jax.jit(jaxserve.token_logprobs)(model, np.array([ids]))[0], atol=0.02)
    np.testing.assert_allclose(next(got), want[0], atol=1e-4, rtol=0)
