"""`save_model`: what it writes, transformers reads as the model that was saved."""

import json
import shutil

import jax
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import jaxserve
from tests.encoders import save_bert
from tests.fixtures import SMOL, oracle_logits, random_prompts
from tests.models.derived import DERIVED
from tests.models.drafts import save_qwen_nextn
from tests.models.towers import READERS
from tests.models.variants import MAIN_VARIANTS, VARIANTS

[IDS] = random_prompts([20], vocab_size=150)
SAVERS = {name: VARIANTS[name] for name in (*MAIN_VARIANTS, *DERIVED, "deepseek v2", "GraniteMoe, stacked")} | READERS
SAVERS["BERT"] = save_bert


def tensors_in(folder):
    return {
        name: array
        for file in folder.glob("*.safetensors")
        for name, array in safetensors.numpy.load_file(file).items()
    }


def doubled(model):
    return jax.tree.map(lambda weight: jax.device_put(2 * np.asarray(weight), weight.sharding), model)


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.slow
def test_every_familys_tensors_come_back_as_transformers_saved_them(name, tmp_path):
    """Doubling is exact. Only a tensor that the module has no place for may keep its value."""
    SAVERS[name](tmp_path / "base")
    model = jaxserve.load_model(
        tmp_path / "base", device="cpu", tp_size=1 if name == "BERT" else 4 if "llama" in name else 1
    )
    jaxserve.save_model(doubled(model), tmp_path / "saved")
    base, saved = tensors_in(tmp_path / "base"), tensors_in(tmp_path / "saved")
    assert saved.keys() == base.keys()
    for key, tensor in base.items():
        np.testing.assert_array_equal(saved[key], tensor * (1 if model.ignores(model.respelled(key)) else 2), key)
    assert json.loads((tmp_path / "saved/config.json").read_text()) == json.loads(
        (tmp_path / "base/config.json").read_text()
    )


@pytest.mark.parametrize("name", ["llama, tied and with biases", "phi3", "Qwen3Next"])
@pytest.mark.quick_for(name=["phi3"])
def test_a_merged_adapter_gives_our_logits_in_transformers_and_in_peft(name, tmp_path):
    oracle = VARIANTS[name](tmp_path / "base")
    model, random = jaxserve.load_model(tmp_path / "base", device="cpu"), np.random.default_rng(0)
    adapter = jaxserve.init_lora(model, 2, "all-linear", alpha=3)
    adapter = jax.tree.map(lambda like: 0.1 * random.standard_normal(like.shape, np.float32), adapter)
    want = jax.jit(jaxserve.forward)(model, np.array([IDS]), lora=adapter)[0]
    assert np.abs(want - oracle_logits(oracle, IDS)).max() > 0.1

    jaxserve.save_model(model, tmp_path / "merged", lora=adapter)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    np.testing.assert_allclose(oracle_logits(merged, IDS), want, atol=1e-4, rtol=0)
    if name == "phi3":  # PEFT finds the base model by the name that was recorded.
        jaxserve.save_lora(adapter, tmp_path / "adapter")
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
        np.testing.assert_allclose(oracle_logits(adapted, IDS), want, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_hub_model_keeps_its_tokenizer_and_names_its_type(smol, tmp_path):
    jaxserve.save_model(smol.model, tmp_path)
    tokenizer, saved = (
        kind.from_pretrained(tmp_path) for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    assert saved.dtype == torch.float32 and tokenizer.chat_template == smol.tokenizer.chat_template
    assert tokenizer.decode(oracle_logits(saved, tokenizer.encode("one, two, three,"))[-1].argmax()) == " four"
    assert repr(smol.model) == f"<Llama from {SMOL}: 30 Attention, 30 GatedMLP; 538.1 MB>"


def test_a_draft_layer_is_copied_and_weights_outlive_their_checkpoint(tmp_path, caplog):
    save_qwen_nextn(tmp_path / "base", "Qwen3_5")
    model = jaxserve.load_model(tmp_path / "base", device="cpu")
    jaxserve.save_model(model, tmp_path / "whole")
    assert "mtp.fc.weight" in tensors_in(tmp_path / "whole")
    shutil.rmtree(tmp_path / "base")
    jaxserve.save_model(model, tmp_path / "alone")
    assert "has no tokenizer" in caplog.text
    jax.tree.map(np.testing.assert_array_equal, jaxserve.load_model(tmp_path / "alone", device="cpu"), model)


def test_what_cannot_be_saved_is_refused_and_nothing_is_overwritten(tiny_copy, tmp_path):
    model = jaxserve.load_model(tiny_copy, device="cpu")
    jaxserve.save_model(model, tmp_path / "saved")
    refused = {
        "exists. Choose another folder, or pass overwrite=True": (model, tmp_path / "saved"),
        "holds the checkpoint being read": (model, tiny_copy),
        "quantized weights": (jaxserve.load_model(tiny_copy, device="cpu", quantization="int8"), tmp_path / "new"),
        "must come from load_model": (jaxserve.init_lora(model), tmp_path / "new"),
    }
    for message, arguments in refused.items():
        with pytest.raises(jaxserve.InvalidArgumentError, match=message):
            jaxserve.save_model(*arguments)
    jaxserve.save_model(doubled(model), tmp_path / "saved", overwrite=True)
    np.testing.assert_array_equal(tensors_in(tmp_path / "saved")["model.norm.weight"], 2 * model.norm.weight[...])
