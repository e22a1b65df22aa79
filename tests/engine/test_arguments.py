"""Bad input gets an error that names it, before anything runs."""

import dataclasses
import logging

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxserve
from benchmarks.common.shapes import SHAPES
from jaxserve.api.options import EngineOptions
from jaxserve.engine.limits import plan_limits
from jaxserve.engine.step.programs.sampling import pack_settings
from jaxserve.models.config import Settings
from jaxserve.models.registry import build_model
from jaxserve.sharding.devices import DeviceMemory
from jaxserve.sharding.mesh import Layout, Sizes
from tests.fixtures import cpu_engine, greedy
from tests.values import VALUES, examples

NAN = float("nan")


def test_bad_calls_run_nothing_and_the_next_one_works(engine):
    bad_params = [
        *({"temperature": value} for value in (NAN, -1, float("inf"), "hot", True)),
        *({name: 0} for name in ("n", "repetition_penalty")),
        {"top_p": 1.5},
        {"min_p": -0.1},
        {"frequency_penalty": 3},
        {"max_new_tokens": -1},
        {"max_new_tokens": 2.5},
        {"min_new_tokens": 5, "max_new_tokens": 4},
        {"seed": 2**64},
        {"seed": 1, "sampling_seed": 2},
        {"top_k": -2},
        {"stop": 0},
        {"stop_regex": "needs a tokenizer"},
        {"stop": "needs a tokenizer"},
        {"ignore_eos": "no"},
        {"logprobs_mode": "other"},
        {"regex": "a+"},
        {"temprature": 1},
        *({"stop_token_ids": ids} for ids in ([160], [-1], 3)),
        *({"logit_bias": bias} for bias in ({160: 1}, {"-1": 1}, {"a": 1}, {1: NAN}, [1])),
    ]
    bad_options = [
        *({"input_ids": ids} for ids in ([160], [-1], [], [1.0], [True], "12", [[1], []], [1, [2]], [2**70])),
        *({"token_ids_logprob": ids, "return_logprob": True} for ids in ([160], [-1], [])),
        {"top_logprobs_num": 129, "return_logprob": True},
        {"logprob_start_len": 9, "return_logprob": True},
        {"top_logprobs_num": 2},
        {"sampling_params": [{}, {}]},
        {"sampling_params": "greedy"},
        {"prompt": "both"},
        {"rid": ["a", "a"], "input_ids": [[1], [2]]},
        {"rid": "a", "input_ids": [[1], [2]]},
        {"image_data": "cat.png"},
        {"lora_path": "adapter"},
        {"stream": "yes"},
        {"return_logprobs": True},
    ]
    for name, call in [(next(iter(p)), {"sampling_params": p}) for p in bad_params] + [
        (next(iter(o)), o) for o in bad_options
    ]:
        with pytest.raises(jaxserve.InvalidArgumentError, match=name):
            engine.generate(**{"input_ids": [1, 2], **call})
    with pytest.raises(ValueError, match=r"Item 2: input_ids\[1\] is 160"):
        engine.generate(input_ids=[[1], [2], [3, 160]])
    assert engine.get_server_info()["steps"] == 0
    assert len(engine.generate(None, greedy(2), [1])["output_ids"]) == 2


def test_bad_ids_in_score_and_encode(engine):
    for bad in ([160], [-1], []):
        for method, arguments, name in (
            (engine.score, ([1], [[2]], bad), "label_token_ids"),
            (engine.score, (bad, [[]], [3]), "query"),
            (engine.score, ([], [bad], [3]), "item"),
            (engine.encode, (None, [[1], bad]), "input_ids"),
        ):
            with pytest.raises(jaxserve.InvalidArgumentError, match=name):
                method(*arguments)
    assert engine.get_server_info()["steps"] == 0
    assert 0 < engine.score([1], [[2]], [3])[0][0] < 1


def test_arrays_objects_and_none_are_accepted(engine):
    want = engine.generate(None, greedy(3), [4, 5])["output_ids"]
    params = jaxserve.SamplingParams(
        temperature=np.float32(0), max_new_tokens=np.int64(3), stop_token_ids=[], top_p=None
    )
    for ids in (np.array([4, 5]), jnp.array([4, 5]), (4, 5), [np.int32(4), 5]):
        assert engine.generate(None, params, ids, lora_path=None, return_hidden_states=False)["output_ids"] == want
    assert [r["output_ids"] for r in engine.generate(None, greedy(3, n=2), np.array([[4, 5], [6, 7]]))][:2] == [
        want,
        want,
    ]
    assert len(engine.generate(None, greedy(None), [4, 5])["output_ids"]) == 126
    assert engine.generate([]) == []


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hi", "messages is 'Hi'"),
        ([], r"messages is \[\]"),
        ([{"content": "Hi"}], r"messages\[0\]"),
        ([{"role": "user"}], r"messages\[0\].content"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}], "reads only text"),
        ([[{"role": "user", "content": "Hi"}], [{"role": "user", "content": "\ud800"}]], "Item 1: .*lone surrogate"),
        ([{"role": "user", "content": "word " * 200}], "tokens, but the cache holds 128"),
    ],
)
def test_bad_messages(smol, messages, message):
    with pytest.raises(ValueError, match=message):
        smol.chat(messages)


NAMES = st.sampled_from([spec.name for spec in dataclasses.fields(jaxserve.SamplingParams)])


@examples(500)
@given(st.dictionaries(NAMES, VALUES | st.dictionaries(st.integers(), VALUES, max_size=2), max_size=2))
def test_sampling_parameters_are_refused_by_name_or_usable(values):
    try:
        params = jaxserve.SamplingParams.parse(values)
    except jaxserve.InvalidArgumentError as error:
        assert any(name in str(error) for name in values)
    else:
        assert np.isfinite(pack_settings(params, params.seed or 0, 0, 1)[-6:].view(np.float32)).all()
        assert dataclasses.replace(params) == params


@pytest.mark.parametrize(
    "options",
    [
        {"page_size": 0},
        {"dtype": "int8"},
        {"device": "abacus"},
        {"device": "cpu:9"},
        {"load_format": "pt"},
        {"kernel_backend": "fast"},
        {"mem_fraction_static": 1.5},
        {"mem_fraction_static": 1.0},
        {"context_length": 257},
        {"max_total_tokens": 2**31 - 1},
        {"json_model_override_args": "{"},
        {"revision": "main"},
        {"chat_template": "{{ x }}"},
        {"quantization": "awq"},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"quantization_param_path": "scales.json"},
        {"quantization_param_path": "missing.json", "kv_cache_dtype": "fp8_e4m3"},
        {"tp_size": 16},
        {"tp_size": 0},
        {"ep_size": 2},
        {"ep_size": 2, "tp_size": 2},
        {"dp_size": 5, "tp_size": 2},
        {"enable_dp_attention": True},
        {"attn_dp_size": 2, "dp_size": 4, "tp_size": 4},
        {"max_running_requests": 1, "attn_dp_size": 2, "tp_size": 2},
        {"nnodes": 2},
        {"node_rank": 1},
        {"dist_init_addr": "localhost:1"},
        {"dist_init_addr": "no port", "nnodes": 2, "tp_size": 2},
        {"json_model_override_args": {"max_position_embedding": 9}},
        {"attention_backend": "triton"},
    ],
    ids=str,
)
def test_bad_engine_options(tiny, options):
    with pytest.raises(jaxserve.InvalidArgumentError, match=next(iter(options))):
        cpu_engine(tiny[0], **options)


def test_options_that_sglang_scripts_pass(tiny):
    options = {
        "tp_size": 1,
        "trust_remote_code": True,
        "tokenizer_mode": "auto",
        "quantization": None,
        "chunked_prefill_size": -1,
    }
    with cpu_engine(tiny[0], context_length=20, **options) as engine:
        assert engine.get_server_info()["chunked_prefill_size"] == 512
        with pytest.raises(ValueError, match=r"20 tokens, but the context holds 20.*context_length"):
            engine.generate(input_ids=[1] * 20)


def test_the_cache_is_sized_from_memory():
    model = build_model(Settings(SHAPES["llama-3.1-8b"]), jnp.bfloat16)
    weights, token = 2 * 8_030_261_248, 131_072

    def tokens(free, on_cpu=False, **options):
        return plan_limits(
            model, None, Layout.of(Sizes()), EngineOptions(model_path="m", **options), DeviceMemory(80e9, free), on_cpu
        ).total_tokens

    assert 0.96 < tokens(76e9) * token / (0.85 * 80e9 - weights) <= 1
    assert 0.96 < tokens(76e9, mem_fraction_static=0.9) * token / (0.9 * 80e9 - weights) <= 1
    assert 0.9 < tokens(60e9) * token / (60e9 - weights) < 0.95
    with pytest.raises(ValueError, match="XLA_PYTHON_CLIENT_MEM_FRACTION"):
        tokens(60e9, mem_fraction_static=0.9)
    with pytest.raises(jaxserve.CheckpointError, match="no room for a cache"):
        tokens(17e9)
    assert 1.9e9 < tokens(76e9, on_cpu=True) * token <= 2e9


def test_a_context_that_is_cut_gets_a_notice(tiny, caplog, monkeypatch):
    monkeypatch.setattr("jaxserve.engine.limits.CPU_CACHE_BYTES", 50_000)
    with caplog.at_level(logging.WARNING, "jaxserve"), cpu_engine(tiny[0]) as engine:
        assert engine.get_server_info()["context_length"] == 80
    assert "holds 80 tokens, so the context is cut from 256" in caplog.text
