"""The whole engine on the tuned kernels."""

from unittest import mock

import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.engine import startup
from jaxserve.kernels.mosaic import dense_matmul
from jaxserve.kernels.ops import Ops
from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    assert_follows_oracle,
    cpu_engine,
    greedy,
    logprobs_of,
    oracle_logprobs,
    random_prompts,
    save_llama,
)
from tests.models.variants import VARIANTS
from tests.training.adapters import ATTENTION, EVERYTHING, save_peft


@pytest.mark.parametrize("variant", ["llama", "deepseek v3", "Qwen3_5"])
@pytest.mark.slow
@pytest.mark.every_bucket
def test_interpreted_kernels_in_a_step(variant, tmp_path, interpreter, tuning, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")
    monkeypatch.setattr(startup, "choose_ops", lambda needs, *_, **__: Ops(tuple({need.op for need in needs}), tuning))
    few_heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2} if variant == "Qwen3_5" else {}
    oracle, prompts = VARIANTS[variant](tmp_path, **few_heads), random_prompts([3, 76])
    with cpu_engine(tmp_path, chunked_prefill_size=72, max_running_requests=2, max_total_tokens=128) as engine:
        assert "xla" not in engine.get_server_info()["kernels"].values()
        for prompt, result in zip(prompts, engine.generate(None, greedy(2), prompts, **ALL_LOGPROBS), strict=True):
            assert_follows_oracle(oracle, prompt, result)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "dora"), [("llama", False), ("Qwen2", True)])
def test_interpreted_adapters_in_a_step_follow_peft(variant, dora, tmp_path, interpreter, tuning, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")
    monkeypatch.setattr(startup, "choose_ops", lambda *_, **__: Ops(("add_low_rank",), tuning))
    oracles = {None: VARIANTS[variant](tmp_path / "model")}
    oracles["wide"] = save_peft(tmp_path / "wide", oracles[None], EVERYTHING, use_dora=dora)
    oracles["narrow"] = save_peft(tmp_path / "narrow", oracles[None], ATTENTION, seed=1, r=9)
    prompts, paths = random_prompts([3, 2, 3]), {name: tmp_path / name for name in ("wide", "narrow")}
    with cpu_engine(tmp_path / "model", lora_paths=paths, **CRAMPED) as engine:
        results = engine.generate(None, greedy(2), prompts, lora_path=list(oracles), **ALL_LOGPROBS)
    for oracle, prompt, result in zip(oracles.values(), prompts, results, strict=True):
        assert_follows_oracle(oracle, prompt, result)


@pytest.mark.slow
def test_interpreted_kernels_on_quantized_weights(tmp_path, interpreter, tuning, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")
    VARIANTS["deepseek v3"](tmp_path)
    results = []
    for tuned in (False, True):
        monkeypatch.setattr(
            startup, "choose_ops", lambda needs, *_, t=tuned, **__: Ops(tuple({n.op for n in needs if t}), tuning)
        )
        with cpu_engine(tmp_path, quantization="fp8", **CRAMPED) as engine:
            results.append(logprobs_of(engine.generate(None, greedy(1), [5, 6, 7], **ALL_LOGPROBS)))
    np.testing.assert_allclose(*results, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_interpreted_kernels_on_a_mesh(tmp_path, interpreter, tuning, monkeypatch):
    """One device at a time is in the interpreter, which is not safe in threads."""
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")
    monkeypatch.setattr(startup, "choose_ops", lambda needs, *_, **__: Ops(tuple({need.op for need in needs}), tuning))
    oracle, prompts = VARIANTS["deepseek v3"](tmp_path), random_prompts([3, 7])
    with cpu_engine(tmp_path, tp_size=4, ep_size=4, attn_dp_size=2, **CRAMPED) as engine:
        for prompt, result in zip(prompts, engine.generate(None, greedy(1), prompts, **ALL_LOGPROBS), strict=True):
            assert_follows_oracle(oracle, prompt, result)


@pytest.mark.slow
def test_the_gated_kernel_in_a_step(tmp_path, interpreter, tuning, monkeypatch):
    ops = Ops(("dense",), tuning.with_tile("dense.gated", kernel="mosaic", programs=2).with_tile("dense.few"))
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")
    monkeypatch.setattr(startup, "choose_ops", lambda *_, **__: ops)
    oracle, [prompt] = save_llama(tmp_path, hidden_size=64, intermediate_size=448), random_prompts([8])

    def interpreted(*arguments, run=dense_matmul.dense, **options):
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):  # It holds for one thread.
            return run(*arguments, **options)

    with (
        mock.patch.object(dense_matmul, "dense", wraps=interpreted) as kernel,
        cpu_engine(tmp_path, dtype="float16", **CRAMPED) as engine,
    ):
        got = logprobs_of(engine.generate(None, greedy(0), prompt, **ALL_LOGPROBS))
    assert kernel.called
    np.testing.assert_allclose(got, oracle_logprobs(oracle, prompt)[np.arange(7), prompt[1:]], atol=0.02, rtol=0)


def test_tuned_is_refused_on_a_cpu(tiny):
    with pytest.raises(ValueError, match="add_low_rank: the tuned kernels need an NVIDIA GPU"):
        cpu_engine(tiny[0], kernel_backend="tuned")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "backend"),
    [("llama", "tuned"), ("llama", "xla"), ("deepseek v2", "tuned"), ("deepseek v3", "tuned"), ("hunyuan", "tuned")],
)
def test_float32_on_the_gpu_with_preemption(variant, backend, tmp_path):
    oracle, prompts = VARIANTS[variant](tmp_path), random_prompts([40, 3, 99, 17, 33])
    options = {"page_size": 4, "chunked_prefill_size": 96, "max_running_requests": 8, "max_total_tokens": 224}
    with cpu_engine(tmp_path, device="cuda", dtype="float32", kernel_backend=backend, **options) as engine:
        for prompt, result in zip(prompts, engine.generate(None, greedy(30), prompts, **ALL_LOGPROBS), strict=True):
            assert_follows_oracle(oracle, prompt, result)
        assert engine.get_server_info()["preemptions"] > 0


@pytest.mark.gpu
def test_sampling_on_the_gpu_agrees_with_the_cpu(tiny):
    params = {
        "temperature": 0.8,
        "top_p": 0.9,
        "top_k": 30,
        "frequency_penalty": 0.5,
        "seed": 3,
        "n": 4,
        "max_new_tokens": 12,
    }
    ids = {}
    for device in ("cpu", "cuda"):
        with cpu_engine(tiny[0], device=device, dtype="float32", **CRAMPED) as engine:
            ids[device] = [result["output_ids"] for result in engine.generate(None, params, [5, 6, 7])]
    assert ids["cuda"] == ids["cpu"]
