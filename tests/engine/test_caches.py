"""Pages, the prefix cache and windows, through the engine."""

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    TINY,
    assert_follows_oracle,
    cpu_engine,
    greedy,
    random_prompts,
    randomized,
    wait_until_idle,
)
from tests.models.variants import with_rope


@pytest.mark.every_bucket
def test_shared_prefixes_of_every_length(tiny, engine):
    base, tail = random_prompts([14, 3])
    for shared in range(15):
        engine.flush_cache()
        assert engine.generate(None, greedy(1), base)["meta_info"]["cached_tokens"] == 0
        for prompt in (base[:shared] + tail, base[: shared or 1]):
            result = engine.generate(None, greedy(6), prompt, return_logprob=True)
            assert result["meta_info"]["cached_tokens"] == min(shared, len(prompt) - 1) // 4 * 4
            assert_follows_oracle(tiny[1], prompt, result)


def test_generated_tokens_are_reused_unless_the_cache_is_off(tiny):
    for off, cached in ((False, 20), (True, 0)):
        with cpu_engine(tiny[0], disable_radix_cache=off, **CRAMPED) as engine:
            prompt = [1, 2, 3, *engine.generate(None, greedy(20), [1, 2, 3])["output_ids"], 4]
            result = engine.generate(None, greedy(3), prompt, return_logprob=True)
        assert result["meta_info"]["cached_tokens"] == cached
        assert_follows_oracle(tiny[1], prompt, result)


def test_a_request_larger_than_the_pool(engine):
    long, fitting = random_prompts([200, 100])
    with pytest.raises(ValueError, match=r"200 tokens, but the cache holds 128.*max_total_tokens"):
        engine.generate(None, greedy(1), long)
    first, second = engine.generate(None, greedy(100), [fitting, [1]])
    assert first["meta_info"]["finish_reason"] == {"type": "length", "length": 28}
    assert len(second["output_ids"]) == 100


@pytest.mark.every_bucket
def test_nan_in_free_and_spare_pages_changes_nothing(tiny, engine):
    runner = engine._served.worker.runner
    runner.state = runner.state._replace(pools=jax.tree.map(lambda pool: pool * np.nan, runner.state.pools))
    prompts = random_prompts([5, 18, 2])
    for prompt, result in zip(prompts, engine.generate(None, greedy(9), prompts, **ALL_LOGPROBS), strict=True):
        assert_follows_oracle(tiny[1], prompt, result)


def test_a_request_with_nan_fails_alone_and_caches_nothing(tiny, tiny_copy):
    weights = safetensors.torch.load_file(tiny_copy / "model.safetensors")
    weights["model.embed_tokens.weight"][159] = torch.nan
    safetensors.torch.save_file(weights, tiny_copy / "model.safetensors")
    good, bad = [1, 2], [*range(20), 159, *range(20)]
    with cpu_engine(tiny_copy, **CRAMPED) as engine:
        failed, fine = engine.generate(None, greedy(2), [bad, good], return_logprob=True)
        assert failed["meta_info"]["finish_reason"]["type"] == "abort"
        assert "not finite" in failed["meta_info"]["finish_reason"]["message"]
        assert_follows_oracle(tiny[1], good, fine)
        assert wait_until_idle(engine)["pages_cached"] == 0
        assert_follows_oracle(tiny[1], bad[:20], engine.generate(None, greedy(5), bad[:20], return_logprob=True))


def test_a_request_in_flight_puts_nothing_back_after_a_flush(engine, gate):
    gate.close_after(3)
    stream = engine.generate(None, greedy(40), list(range(9)), stream=True)
    gate.wait_until_blocked()
    engine._served.worker._commands.put(engine._served.worker.scheduler.flush)
    gate.open()
    list(stream)
    assert wait_until_idle(engine)["pages_cached"] == 0


def test_dynamic_rope_follows_each_request_as_transformers_generate_does(tmp_path):
    """Prompts on both sides of the 32 trained positions, which share a prefix but not its keys."""
    [long] = random_prompts([50])
    prompts = [long[:28], long, long[:40], long[:28]]
    with_rope(tmp_path, "dynamic")
    with cpu_engine(tmp_path, **CRAMPED) as engine:
        runs = [engine.generate(None, greedy(12), prompts, return_logprob=True) for _ in range(2)]
    for prompt, *results in zip(prompts, *runs, strict=True):
        oracle = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path
        )  # Anew, since it remembers the longest input.
        want = oracle.generate(
            torch.tensor([prompt]), max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        for result in results:
            assert result["output_ids"] == want.sequences[0, len(prompt) :].tolist()
            got = [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]
            np.testing.assert_allclose(got, torch.cat(want.logits).log_softmax(-1).amax(-1), atol=1e-4)


def test_window_layers_keep_only_their_window(tmp_path):
    oracle = randomized(
        transformers.MinistralConfig(**TINY, sliding_window=6, layer_types=["sliding_attention", "full_attention"])
    )
    oracle.save_pretrained(tmp_path)
    prompts = random_prompts([90, 11, 47])
    with cpu_engine(tmp_path, **CRAMPED | {"max_running_requests": 2}) as engine:
        assert engine.get_server_info()["pages_total"] == 32 + 10
        for prompt, result in zip(prompts, engine.generate(None, greedy(30), prompts, **ALL_LOGPROBS), strict=True):
            assert_follows_oracle(oracle, prompt, result)
        longer = prompts[0] + engine.generate(None, greedy(4), prompts[0])["output_ids"]
        result = engine.generate(None, greedy(5), longer, return_logprob=True)
        assert result["meta_info"]["cached_tokens"] == 92
        assert_follows_oracle(oracle, longer, result)
