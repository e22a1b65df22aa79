"""Several decode steps in one dispatch, and the choice of how many."""

import numpy as np
import pytest

from jaxserve.engine.scheduling.pacing import Kind, Pacer
from tests.compiling import always_looping
from tests.fixtures import (
    CRAMPED,
    assert_follows_oracle,
    cpu_engine,
    greedy,
    logprobs_of,
    random_prompts,
    wait_until_idle,
)
from tests.models.variants import VARIANTS


def test_results_are_those_of_single_steps(engine):
    """With seeds, penalties, a filter and preemption, and a stop in each turn of a loop."""
    prompts, drawn = random_prompts([5, 11, 3, 8, 6, 9]), {"top_p": 0.9, "frequency_penalty": 0.7, "max_new_tokens": 27}
    params = [drawn | {"seed": seed} for seed in range(6)]
    for turn, (own, free) in enumerate(zip(params[:4], engine.generate(None, params[:4], prompts[:4]), strict=True)):
        own["stop_token_ids"] = [free["output_ids"][20 + turn]]
    want = engine.generate(None, params, prompts, return_logprob=True)
    engine.flush_cache()
    before = engine.get_server_info()["preemptions"]
    with always_looping(4) as taken:
        got = engine.generate(None, params, prompts, return_logprob=True)
        chunks = list(engine.generate(None, params[0], prompts[0], return_logprob=True, stream=True))
    assert {*taken} == {1, 2, 4} and wait_until_idle(engine)["preemptions"] > before
    for ours, theirs in zip([*got, chunks[-1]], [*want, want[0]], strict=True):
        assert ours["output_ids"] == theirs["output_ids"]
        assert ours["meta_info"]["finish_reason"] == theirs["meta_info"]["finish_reason"]
        np.testing.assert_allclose(logprobs_of(ours), logprobs_of(theirs), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_drafted_request_loops_to_its_end(tmp_path):
    """Its last drafts pass its length, unless the context ends there."""
    oracle, [prompt] = VARIANTS["llama"](tmp_path), random_prompts([7])
    options = {"speculative_algorithm": "NGRAM", "context_length": 32, "page_size": 4}
    with cpu_engine(tmp_path, **options) as engine, always_looping(2) as taken:
        short = engine.generate(None, greedy(7), prompt, return_logprob=True)
        assert wait_until_idle(engine) and taken == [1, 2, 2, 2]
        whole = engine.generate(None, greedy(25), prompt, return_logprob=True)
    assert (len(short["output_ids"]), len(whole["output_ids"])) == (7, 25)
    assert_follows_oracle(oracle, prompt, short)
    assert_follows_oracle(oracle, prompt, whole)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "options"), [("gemma 3", {}), ("deepseek v3", {"tp_size": 2, "attn_dp_size": 2})])
def test_a_later_turn_reuses_nothing_from_past_a_stop(variant, options, tmp_path):
    oracle, [prompt, other] = VARIANTS[variant](tmp_path), random_prompts([7, 9])
    with cpu_engine(tmp_path, **CRAMPED, **options) as engine, always_looping(8) as taken:
        whole = engine.generate(None, greedy(26), prompt, return_logprob=True)
        engine.flush_cache()
        stopping = greedy(26, stop_token_ids=[whole["output_ids"][11]])
        first, _ = engine.generate(None, [stopping, greedy(26)], [prompt, other], return_logprob=True)
        longer = prompt + first["output_ids"] + other
        second = engine.generate(None, greedy(10), longer, return_logprob=True)
    assert 8 in taken and second["meta_info"]["cached_tokens"] > 0
    assert_follows_oracle(oracle, prompt, whole)
    assert_follows_oracle(oracle, longer, second)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"speculative_algorithm": "NGRAM", "speculative_num_steps": 1}])
def test_a_hybrid_model_loops_between_its_snapshots(options, tmp_path):
    oracle, [prompt, other] = VARIANTS["Qwen3_5"](tmp_path), random_prompts([7, 9])
    with cpu_engine(tmp_path, page_size=16, max_total_tokens=256, **options) as engine, always_looping(4) as taken:
        first = engine.generate(None, greedy(40), prompt, return_logprob=True)
        longer = prompt + first["output_ids"] + other
        second = engine.generate(None, greedy(10), longer, return_logprob=True)
    assert 4 in taken and second["meta_info"]["cached_tokens"] == 32
    assert_follows_oracle(oracle, prompt, first)
    assert_follows_oracle(oracle, longer, second)


@pytest.mark.parametrize(
    ("milliseconds", "device_waited", "want"),
    [(0.5, False, 8), (1, False, 4), (2.5, False, 2), (4, False, 1), (4, True, 2)],
)
def test_a_dispatch_stays_short(milliseconds, device_waited, want):
    pacer, now = Pacer(), 0
    for turn in range(20):
        assert pacer.steps(Kind(16)) == 1 or turn > 4
        steps = pacer.steps(Kind(16))
        now += steps * milliseconds / 1000 + (turn == 12)  # One long pause changes nothing.
        pacer.count(Kind(16), steps, now, device_waited=device_waited)
    assert (pacer.steps(Kind(16)), pacer.steps(Kind(64))) == (want, 1)


@pytest.mark.parametrize(("device", "host", "want"), [(3.3, 5, 2), (1.65, 4, 4), (3.3, 2, 1)])
def test_a_slow_host_settles_on_a_dispatch_that_keeps_the_device_busy(device, host, want):
    pacer, now, taken = Pacer(), 0, []
    for _ in range(80):
        taken.append(steps := pacer.steps(Kind(1)))
        now += max(steps * device, host) / 1000
        pacer.count(Kind(1), steps, now, device_waited=host > steps * device)
    assert set(taken[30:]) == {want}
