"""The whole engine on the tuned kernels."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxserve
from jaxserve.engine import startup
from jaxserve.kernels.mosaic import gated_matmul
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
    randomized,
    save_llama,
)
from tests.models.variants import VARIANTS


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

    def interpreted(*arguments, run=gated_matmul.gated_dense, **options):
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):  # It holds for one thread.
            return run(*arguments, **options)

    with (
        mock.patch.object(gated_matmul, "gated_dense", wraps=interpreted) as kernel,
        cpu_engine(tmp_path, dtype="float16", **CRAMPED) as engine,
    ):
        got = logprobs_of(engine.generate(None, greedy(0), prompt, **ALL_LOGPROBS))
    assert kernel.called
    np.testing.assert_allclose(got, oracle_logprobs(oracle, prompt)[np.arange(7), prompt[1:]], atol=0.02, rtol=0)


def test_tuned_is_refused_on_a_cpu(tiny):
    with pytest.raises(ValueError, match="add_norm: the tuned kernels need an NVIDIA GPU"):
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


def bf16_errors(config, chunk, folder):
    """The root-mean-square logprob errors of the tuned engine and of transformers, in bf16 against float32."""
    with torch.device("cuda"):
        model = randomized(config).to(torch.bfloat16)
    model.save_pretrained(folder)
    prompts, watched = random_prompts([700, 150, 33], vocab_size=config.vocab_size), list(range(64))
    options = {
        "kernel_backend": "tuned",
        "max_total_tokens": 4096,
        "chunked_prefill_size": chunk,
        "max_running_requests": 8,
    }
    with jaxserve.Engine(folder, skip_tokenizer_init=True, **options) as engine:
        results = engine.generate(None, greedy(64, ignore_eos=True), prompts, token_ids_logprob=watched, **ALL_LOGPROBS)
    rows = [
        row
        for r in results
        for row in r["meta_info"]["input_token_ids_logprobs"][1:] + r["meta_info"]["output_token_ids_logprobs"]
    ]
    ours = np.array([[entry[0] for entry in row] for row in rows])

    def oracle(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()
        return np.vstack(
            [
                oracle_logprobs(model, p + r["output_ids"][:-1])[:, watched]
                for p, r in zip(prompts, results, strict=True)
            ]
        )

    exact = oracle(torch.float32)
    decoded = np.concatenate([np.arange(len(p) + 63) >= len(p) for p in prompts])
    squares = [(logprobs - exact) ** 2 for logprobs in (ours, oracle(torch.bfloat16))]
    return {
        name: [float(np.sqrt(s[rows].mean())) for s in squares]
        for name, rows in (("prefill", ~decoded), ("decode", decoded))
    }


WIDE = {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 6}
GQA = {"num_attention_heads": 8, "num_key_value_heads": 2}
MLA = {"num_attention_heads": 64, "num_key_value_heads": 64}
# Every expert is chosen, since a choice that flips between two precisions would swamp the rounding being measured.
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 512}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "chunk"),
    [
        (transformers.LlamaConfig(**WIDE, **GQA), 512),
        (transformers.LlamaConfig(**WIDE | {"intermediate_size": 7168}, **GQA), 224),
        (transformers.DeepseekV3Config(**WIDE, **EXPERTS, **MLA, first_k_dense_replace=1), 512),
    ],
    ids=["llama", "llama with the gated kernel", "deepseek v3"],
)
def test_bf16_is_as_close_to_float32_as_transformers_is(config, chunk, tmp_path):
    errors = bf16_errors(config, chunk, tmp_path)
    print(errors)
    assert all(ours < 1.5 * theirs for ours, theirs in errors.values()), errors


@pytest.mark.gpu
def test_real_weights_in_bfloat16_are_as_close_to_float32_as_in_transformers(smol_folder):
    """Prompts go through prefill, and their continuations through decode."""
    texts = ["Why is the sky blue?", "Write a Python function that sorts a list.", "Tell a story about a lighthouse."]
    exact, rounded = (
        transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=dtype).cuda()
        for dtype in (torch.float32, torch.bfloat16)
    )
    with jaxserve.Engine(smol_folder, max_total_tokens=4096) as engine:
        assert "xla" not in engine.get_server_info()["kernels"].values()
        chats = [[{"role": "user", "content": text}] for text in texts]
        results = engine.chat(chats, {"max_new_tokens": 200, "ignore_eos": True, "seed": 0}, **ALL_LOGPROBS)
    ours, theirs = [], []
    for result in results:
        ids = [entry[1] for entry in result["meta_info"]["input_token_logprobs"]] + result["output_ids"]
        want, peer = (oracle_logprobs(model, ids[:-1])[np.arange(len(ids) - 1), ids[1:]] for model in (exact, rounded))
        ours += list(logprobs_of(result) - want)
        theirs += list(peer - want)
    errors = [np.sqrt(np.mean(np.square(each))) for each in (ours, theirs)]
    print(f"Root mean square error of {len(ours)} logprobs: ours {errors[0]:.4f}, transformers' {errors[1]:.4f}")
    assert errors[0] <= 1.5 * errors[1]
