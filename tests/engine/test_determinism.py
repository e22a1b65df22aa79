"""A request's bits depend on nothing but the request, and training computes the same ones."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest

import jaxserve
from jaxserve import InvalidArgumentError
from jaxserve.kernels import ops
from jaxserve.kernels.tuning import Tuning
from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    assert_follows_oracle,
    cpu_engine,
    greedy,
    logprobs_of,
    random_prompts,
)
from tests.models.towers import END, MARK, READERS, START
from tests.models.variants import VARIANTS
from tests.training.adapters import ATTENTION, save_peft

ON = {"enable_deterministic_inference": True}
PROMPT, *OTHERS = random_prompts([141, 3, 30, 17, 60, 1])
DRAWN = {"temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.3, "seed": 7, "max_new_tokens": 12}
DRAWN |= {"ignore_eos": True}
TIGHT = CRAMPED | {"max_total_tokens": 192, "chunked_prefill_size": 24}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def bits(result):
    return result["output_ids"], logprobs_of(result).astype(np.float32).tobytes()


def among_others(engine, prompt, params, **options):
    """Its result alone, and then last of several, so that it is the first to be preempted."""
    alone = engine.generate(None, params, prompt, **ALL_LOGPROBS, **options)
    engine.flush_cache()
    own = {name: [None] * len(OTHERS) + [value] for name, value in options.items()}
    others = [greedy(25 + 9 * number, ignore_eos=True) for number in range(len(OTHERS))]
    return alone, engine.generate(None, [*others, params], [*OTHERS, prompt], **ALL_LOGPROBS, **own)[-1]


def trained_bits(model, prompt, result, **options):
    """From a row with padding on both sides, beside another one."""
    ids = prompt + result["output_ids"]
    batch = np.array([[9] * (len(ids) + 5), [0, 0, *ids, 0, 0, 0]])
    mask = np.array([[1] * batch.shape[1], [0, 0, *[1] * len(ids), 0, 0, 0]])
    logprobs = jaxserve.token_logprobs(model, batch, attention_mask=mask, deterministic=True, **options)
    return result["output_ids"], np.asarray(logprobs[1, 2:-3]).tobytes()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", "bfloat16"), ("deepseek v3", "float32"), ("GptOss", "float16")],
)
@pytest.mark.slow
@pytest.mark.optimized  # It is the optimizations that change bits.
@pytest.mark.ci_for(name=["llama", "deepseek v3"])
def test_bits_are_the_same_alone_in_a_crowd_with_drafts_and_in_training(name, dtype, device, tmp_path):
    oracle, options = VARIANTS[name](tmp_path), ON | {"dtype": dtype, "device": device}
    with cpu_engine(tmp_path, **options, **TIGHT) as engine:
        alone, crowded = among_others(engine, PROMPT, DRAWN)
        assert engine.get_server_info()["preemptions"] > 0
        assert bits(crowded) == bits(alone) == trained_bits(engine.model, PROMPT, alone)
        cached = engine.generate(None, DRAWN, PROMPT, return_logprob=True)["meta_info"]
        assert cached["cached_tokens"] > 100
        assert cached["output_token_logprobs"] == alone["meta_info"]["output_token_logprobs"]
        best = engine.generate(None, greedy(30), PROMPT[:5] * 3, **ALL_LOGPROBS)
    if dtype == "float32":
        assert_follows_oracle(oracle, PROMPT[:5] * 3, best)
    if device == "cpu" and name != "llama":
        return
    sizes = {"page_size": 16, "chunked_prefill_size": 160, "max_running_requests": 2, "max_total_tokens": 512}
    with cpu_engine(tmp_path, **options, **sizes, speculative_algorithm="NGRAM") as engine:
        drafted = engine.generate(None, [DRAWN, greedy(30)], [PROMPT, PROMPT[:5] * 3], **ALL_LOGPROBS)
    assert list(map(bits, drafted)) == [bits(alone), bits(best)]
    assert drafted[1]["meta_info"]["spec_verify_ct"] > 0


@pytest.mark.slow
@pytest.mark.optimized
def test_an_adapters_bits_depend_on_neither_its_slot_nor_larger_ones(device, tmp_path):
    oracle = VARIANTS["deepseek v3"](tmp_path / "model")
    adapted = save_peft(tmp_path / "own", oracle, ATTENTION)
    save_peft(tmp_path / "larger", oracle, ATTENTION, seed=1, r=70)
    prompt, vector = PROMPT[:20], np.random.default_rng(0).normal(size=oracle.config.hidden_size)
    steered = {"steering": {1: vector}, "steering_positions": slice(3, None)}
    with cpu_engine(tmp_path / "model", **ON, device=device, dtype="float32", **CRAMPED) as engine:
        engine.load_lora_adapter("own", tmp_path / "own")
        assert_follows_oracle(
            adapted, prompt, engine.generate(None, greedy(3), prompt, **ALL_LOGPROBS, lora_path="own")
        )
        alone = engine.generate(None, DRAWN, prompt, **ALL_LOGPROBS, lora_path="own", **steered)
        engine.load_lora_adapter("larger", tmp_path / "larger")
        second = {name: [None, value] for name, value in steered.items()} | {"lora_path": ["larger", "own"]}
        beside = engine.generate(None, DRAWN, [OTHERS[0], prompt], **ALL_LOGPROBS, **second)[1]
        trained = trained_bits(engine.model, prompt, alone, lora=jaxserve.load_lora(tmp_path / "own"), **steered)
    assert bits(alone) == bits(beside) == trained


@pytest.mark.slow
def test_values_and_gradients_are_those_of_the_usual_forward_but_for_rounding(tmp_path):
    VARIANTS["Mixtral"](tmp_path)
    model, ids = jaxserve.load_model(tmp_path, device="cpu"), np.array(random_prompts([9, 9]))
    adapter = jax.tree.map(lambda array: array + 0.05, jaxserve.init_lora(model, 2))
    mask, vector = np.arange(9) >= np.array([[2], [0]]), jnp.full(model.config.hidden_size, 0.1)

    def loss(model, adapter, vector, deterministic):
        options = {"attention_mask": mask, "lora": adapter, "steering": {1: vector}, "deterministic": deterministic}
        output = jaxserve.forward(model, ids, capture=["layers.1.heads"], **options)
        parts = (output.logits, output.captured["layers.1.heads"].sum(2))
        return (
            sum((part * mask[..., None]).mean() for part in parts)
            + jaxserve.token_logprobs(model, ids, **options).mean()
        )

    both = jax.jit(jax.value_and_grad(loss, (0, 1, 2)), static_argnums=3)
    got, want = (jax.tree.leaves(both(model, adapter, vector, mode)) for mode in (True, False))
    for ours, usual in zip(got, want, strict=True):
        assert np.abs(usual).max() > 1e-4
        np.testing.assert_allclose(ours, usual, atol=1e-5, rtol=1e-4)


@pytest.fixture
def as_on_hopper(monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")
    monkeypatch.setattr(ops, "device_declines", lambda _: None)
    monkeypatch.setattr(Tuning, "for_device", lambda _: Tuning.for_architecture("sm_90"))
    monkeypatch.setattr(ops.Ops, "compiler_options", lambda *_, **__: {})


def test_on_a_gpu_no_product_or_sum_of_floats_is_left_to_xla(as_on_hopper, tmp_path):
    VARIANTS["deepseek v3"](tmp_path)
    model = jaxserve.load_model(tmp_path, device="cpu", dtype="bfloat16")
    traced = str(jax.make_jaxpr(lambda model: jaxserve.token_logprobs(model, [PROMPT[:9]], deterministic=True))(model))
    assert all(f"{name}_kernel" in traced for name in ("fixed_product", "fixed_sum", "absorbed_attention"))
    assert not re.search(r"dot_general|f\d\d\[[\d,]*\] = reduce_sum|merge_splits|expanded_attention|mosaic", traced)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "deepseek v3"])
def test_the_tuned_kernels_in_the_interpreter(name, tmp_path, interpreter, as_on_hopper):
    oracle, ids = VARIANTS[name](tmp_path), PROMPT[:6]
    with cpu_engine(tmp_path, **ON, **CRAMPED) as engine:
        kernels = engine.get_server_info()["kernels"]
        assert (kernels["fixed_product"], kernels["fixed_sum"]) == ("triton+mosaic", "triton")
        assert {op for op, version in kernels.items() if "mosaic" in version} == {"add_norm", "fixed_product"}
        assert_follows_oracle(oracle, ids, engine.generate(None, greedy(2), ids, **ALL_LOGPROBS))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("llama", {"tp_size": 2}, "tp_size"),
        ("llama", {"quantization": "int8"}, "quantized weights"),
        ("llama", {"kv_cache_dtype": "fp8_e4m3"}, "an FP8 cache"),
        ("Qwen3_5", {}, "recurrent layers"),
        ("DeepseekV32", {}, "sparse attention"),
    ],
)
def test_what_has_no_fixed_order_is_refused_by_name(name, options, cause, tmp_path):
    VARIANTS[name](tmp_path)
    with pytest.raises(InvalidArgumentError, match=f"enable_deterministic_inference does not work with {cause}"):
        cpu_engine(tmp_path, **ON, **options)
    if "kv_cache_dtype" not in options:
        with pytest.raises(InvalidArgumentError, match=f"deterministic=True does not work with .*{cause}"):
            jaxserve.forward(jaxserve.load_model(tmp_path, device="cpu", **options), [[1]], deterministic=True)


def test_hooks_dora_and_images_are_refused_by_name(tmp_path):
    save_peft(tmp_path / "dora", READERS["Qwen3-VL"](tmp_path).oracle, ["o_proj"], use_dora=True)
    with cpu_engine(tmp_path, **ON, **CRAMPED) as engine:
        with pytest.raises(InvalidArgumentError, match="does not work with DoRA"):
            engine.load_lora_adapter("mine", tmp_path / "dora")
        with pytest.raises(InvalidArgumentError, match="does not work with DoRA"):
            jaxserve.forward(engine.model, [[1]], lora=jaxserve.load_lora(tmp_path / "dora"), deterministic=True)
        with pytest.raises(InvalidArgumentError, match="does not work with hooks"):
            engine.load_hooks("mine", {"logits": abs})
        with pytest.raises(InvalidArgumentError, match="does not work with images"):
            engine.generate(None, greedy(1), [START, MARK, END], [PIL.Image.new("RGB", (9, 9))])
        with pytest.raises(InvalidArgumentError, match="hooks needs deterministic=False"):
            jaxserve.token_logprobs(engine.model, [[1, 2]], hooks={"logits": abs}, deterministic=True)
