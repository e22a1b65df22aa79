"""Evicted pages and snapshots in the host's memory."""

import numpy as np
import pytest

from jaxserve.engine.scheduling.host_cache import HostCache
from tests.fixtures import CRAMPED, assert_follows_oracle, cpu_engine, greedy, random_prompts
from tests.models.variants import VARIANTS

OPTIONS = CRAMPED | {"max_total_tokens": 64, "max_running_requests": 2, "hicache_size": 0.01}
PROMPTS = random_prompts([41, 38, 45, 30])


def hits(engine, oracle, prompts, **options):
    results = engine.generate(None, greedy(5), prompts, return_logprob=True, **options)
    for prompt, result in zip(prompts, results, strict=True):
        assert_follows_oracle(oracle, prompt, result)
    return [result["meta_info"]["cached_tokens"] for result in results]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("gemma 3", {"tp_size": 2, "speculative_algorithm": "NGRAM"}),
        ("Qwen3_5", {"max_mamba_cache_size": 5}),
    ],
    ids=str,
)
@pytest.mark.quick_for(name=["llama"])
def test_prefixes_come_back_after_the_devices_cache_has_turned_over(name, options, tmp_path):
    oracle = VARIANTS[name](tmp_path)
    with cpu_engine(tmp_path, **OPTIONS, **options) as engine:
        assert hits(engine, oracle, PROMPTS) == [0] * 4
        assert sum(map(len, PROMPTS)) > 2 * engine.get_server_info()["max_total_tokens"]
        for _ in range(2):
            assert hits(engine, oracle, PROMPTS) == [(len(prompt) - 1) // 4 * 4 for prompt in PROMPTS]
        assert hits(engine, oracle, PROMPTS[:1], cache_salt="another caller") == [0]
        assert engine.get_server_info()["host_cache_bytes"] > 0
        engine.flush_cache()
        assert engine.get_server_info()["host_cache_bytes"] == 0 and hits(engine, oracle, PROMPTS[:1]) == [0]


def test_pages_are_saved_before_a_prefix_of_many_blocks_takes_their_place(tiny, monkeypatch):
    monkeypatch.setattr("jaxserve.engine.step.programs.offload._BLOCK_PAGES", 1)
    first, second = random_prompts([57, 58])
    with cpu_engine(tiny[0], **OPTIONS) as engine:
        assert [hits(engine, tiny[1], [prompt]) for prompt in (first, second) * 2] == [[0], [0], [56], [56]]


def test_a_small_one_keeps_to_its_size_under_random_traffic(tiny):
    random, found = np.random.default_rng(0), []
    with cpu_engine(tiny[0], **OPTIONS | {"hicache_size": 4e-5}) as engine:
        for _ in range(12):
            prompts = [PROMPTS[n][: random.integers(5, 46)] for n in random.integers(0, 4, 3)]
            found += hits(engine, tiny[1], prompts)
            assert engine.get_server_info()["host_cache_bytes"] <= 40_000
        assert engine.get_server_info()["pages_in_use"] == 0 and max(found) > 20


def test_a_copy_that_is_slower_than_computing_is_not_made(tiny, monkeypatch):
    monkeypatch.setattr("jaxserve.engine.step.programs.offload._CPU_FLOPS", 10**6)
    monkeypatch.setattr(HostCache, "restore", None)
    with cpu_engine(tiny[0], **OPTIONS) as engine:
        hits(engine, tiny[1], PROMPTS)
        assert hits(engine, tiny[1], PROMPTS[:1]) == [0] and engine.get_server_info()["host_cache_bytes"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hicache_size": 1e-9}, "but it needs"),
        ({"hicache_size": 10**6}, "the host has .* free"),
        ({"disable_radix_cache": True}, "does not work with disable_radix_cache"),
        ({"tp_size": 2, "attn_dp_size": 2}, "does not work with enable_dp_attention"),
    ],
)
def test_what_cannot_work_is_refused(options, message, tiny):
    with pytest.raises(ValueError, match=message):
        cpu_engine(tiny[0], **OPTIONS | options)


@pytest.mark.gpu
def test_on_the_gpu_a_restored_prefix_gives_the_same_logprobs(tiny, monkeypatch):
    monkeypatch.setattr("jaxserve.engine.step.programs.offload._ACCELERATOR_FLOPS", 10)
    with cpu_engine(tiny[0], **OPTIONS, device="cuda", dtype="float32") as engine:
        hits(engine, tiny[1], PROMPTS)
        assert min(hits(engine, tiny[1], PROMPTS)) > 20
