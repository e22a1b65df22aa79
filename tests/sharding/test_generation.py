"""Every layout against one device, and one device against transformers."""

import jax
import numpy as np
import pytest

import jaxserve
from jaxserve.engine.scheduling.data_parallel import DataParallelScheduler
from jaxserve.models.registry import FAMILIES
from tests.fixtures import ALL_LOGPROBS, cpu_engine, greedy, oracle_logits, oracle_logprobs, random_prompts, save_llama
from tests.models.derived import DERIVED
from tests.models.towers import READERS
from tests.models.variants import architecture_of
from tests.sharding.layouts import DENSE, WIDE, keywords

PROMPTS = random_prompts([21, 1, 9, 14, 3])
PARAMS = [greedy(9), greedy(2), greedy(14), {"temperature": 0.9, "seed": 5, "max_new_tokens": 8}, greedy(5)]
# (tp, ep, dp). The test of combinations has each family on two or four devices, in each way of splitting.
MIXED = [(4, 4, 2), (8, 1, 1), (8, 8, 1), (8, 2, 1), (8, 4, 4)]
PLAIN = [(8, 1, 1), (8, 1, 8)]
# The other families split with the same code as these two, so they take only the layouts that split the most.
EVERY_SIZE = {"llama": PLAIN, "deepseek v3": MIXED}
FEW_PLAIN, FEW_MIXED = [(8, 1, 1)], [(8, 2, 1), (8, 4, 4)]
CASES = [(f, sizes) for f in WIDE for sizes in EVERY_SIZE.get(f, FEW_PLAIN if f in DENSE else FEW_MIXED)]
CASES += [("deepseek v3", (4, 1, 2)), ("hunyuan", (8, 2, 8))]


def small_engine(folder, sizes, chunk=8, **options):
    """With two requests to a group there are few buckets to compile, and the later requests have to wait."""
    limits = {"chunked_prefill_size": chunk * sizes[2], "max_running_requests": 2 * sizes[2], "max_total_tokens": 128}
    return cpu_engine(folder, page_size=4, **keywords(*sizes), **limits | options)


def run(engine, prompts=PROMPTS, params=PARAMS):
    """Each request's ids, and the logprobs of every token at every position."""
    results = engine.generate(None, params, prompts, token_ids_logprob=list(range(160)), **ALL_LOGPROBS)
    rows = [
        r["meta_info"]["input_token_ids_logprobs"][1:] + r["meta_info"]["output_token_ids_logprobs"] for r in results
    ]
    return [r["output_ids"] for r in results], np.array([[entry[0] for entry in row] for own in rows for row in own])


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    made = {}

    def get(family):
        if family not in made:
            oracle = WIDE[family](folder := tmp_path_factory.mktemp("wide"))
            with small_engine(folder, (1, 1, 1)) as engine:
                ids, logprobs = run(engine)
            want = [oracle_logprobs(oracle, prompt + out[:-1]) for prompt, out in zip(PROMPTS, ids, strict=True)]
            np.testing.assert_allclose(logprobs, np.vstack(want), atol=1e-4, rtol=0)
            made[family] = folder, ids, logprobs
        return made[family]

    return get


def test_every_family_is_here_or_is_sharded_in_its_own_suite(tmp_path):
    suites = WIDE | DERIVED | READERS
    assert {architecture_of(save, tmp_path / name) for name, save in suites.items()} == set(FAMILIES)


QUICK = [("deepseek v3", (4, 4, 2))]
EVERY_BUCKET = [("llama", (8, 1, 1)), ("deepseek v3", (8, 4, 4)), ("hunyuan", (8, 2, 1))]
"""A step of one token has paths of its own."""


def marks_of(case):
    return [pytest.mark.slow] * (case not in QUICK) + [pytest.mark.every_bucket] * (case in EVERY_BUCKET)


@pytest.mark.parametrize(("family", "sizes"), [pytest.param(*case, marks=marks_of(case)) for case in CASES], ids=str)
@pytest.mark.ci_for(family=["llama", "deepseek v3", "gemma 3 with a tower"])
def test_the_same_ids_and_logits_as_one_device(family, sizes, one_device, monkeypatch):
    folder, ids, logprobs = one_device(family)
    busy, complete = [], DataParallelScheduler.complete
    monkeypatch.setattr(
        DataParallelScheduler,
        "complete",
        lambda g, steps: busy.append([len(s.rows) for s in steps]) or complete(g, steps),
    )
    with small_engine(folder, sizes) as engine:
        got_ids, got = run(engine)
    assert got_ids == ids
    np.testing.assert_allclose(got, logprobs, atol=1e-4, rtol=0)
    if sizes[2] > 1:
        assert any(0 in rows for rows in busy) and any(np.count_nonzero(rows) > 1 for rows in busy)


@pytest.mark.slow
def test_every_option_with_groups_preemption_and_the_expanded_form(one_device, compilations):
    folder = one_device("deepseek v3")[0]
    prompts = random_prompts([90, 70, 5, 80, 60, 30])
    sampling = {"temperature": 1.2, "top_p": 0.9, "top_k": 40, "seed": 1, "n": 2, "logit_bias": {"7": 2}}
    params = [greedy(40, repetition_penalty=1.3, frequency_penalty=0.4), sampling | {"max_new_tokens": 40}] * 3
    results = []
    for sizes in ((1, 1, 1), (4, 4, 2)):
        with small_engine(folder, sizes, chunk=96, max_total_tokens=160) as engine:
            engine.warmup()
            compilations.clear()
            options = {"return_routed_experts": [True, False, False] * 2, "return_logprob": True, "top_logprobs_num": 3}
            results.append(engine.generate(None, params, prompts, **options))
            assert engine.get_server_info()["preemptions"] > 0 and not compilations
    for one, many in zip(*results, strict=True):
        assert one["output_ids"] == many["output_ids"]
        np.testing.assert_array_equal(*(r["meta_info"].get("routed_experts") for r in (one, many)))
        tops = (np.array(r["meta_info"]["output_top_logprobs"])[..., :2].astype(float) for r in (one, many))
        np.testing.assert_allclose(*tops, atol=1e-4, rtol=0)


@pytest.mark.parametrize("sizes", [(2, 2, 2), (4, 4, 2), (8, 2, 8)], ids=str)
@pytest.mark.slow
def test_the_ragged_exchange_with_uneven_and_idle_groups(sizes, one_device):
    folder, ids, logprobs = one_device("deepseek v3")
    with small_engine(folder, sizes, moe_a2a_backend="ragged") as engine:
        got_ids, got = run(engine)
    assert got_ids == ids
    np.testing.assert_allclose(got, logprobs, atol=1e-4, rtol=0)


@pytest.mark.gpu
def test_the_real_ragged_collective_on_a_mesh_of_one(one_device):
    folder, ids, logprobs = one_device("deepseek v3")
    with small_engine(folder, (1, 1, 1), moe_a2a_backend="ragged", device="cuda", dtype="float32") as engine:
        got_ids, got = run(engine)
    assert got_ids == ids
    np.testing.assert_allclose(got, logprobs, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("exchange", ["none", "ragged"])
def test_no_token_is_dropped_when_one_device_has_every_chosen_expert(exchange, tmp_path):
    oracle = WIDE["hunyuan"](tmp_path)
    oracle.model.layers[1].mlp.e_score_correction_bias[4:7] = 100
    oracle.save_pretrained(tmp_path)
    with small_engine(tmp_path, (4, 4, 4), moe_a2a_backend=exchange) as engine:
        ids, logprobs = run(engine)
    want = [oracle_logprobs(oracle, prompt + out[:-1]) for prompt, out in zip(PROMPTS, ids, strict=True)]
    np.testing.assert_allclose(logprobs, np.vstack(want), atol=1e-4, rtol=0)


def test_a_cached_prefix_draws_a_request_to_its_group(tiny):
    prompts = random_prompts([20, 20])
    with small_engine(tiny[0], (2, 1, 2)) as engine:
        engine.generate(None, greedy(1), prompts)
        hits = [engine.generate(None, greedy(1), prompt)["meta_info"]["cached_tokens"] for prompt in prompts]
    assert hits == [16, 16]


def test_forward_on_six_devices_with_copied_kv_heads_and_an_odd_vocabulary(tmp_path):
    oracle = save_llama(tmp_path, num_attention_heads=12, num_key_value_heads=4, intermediate_size=72, vocab_size=161)
    model = jaxserve.load_model(tmp_path, device="cpu", tp_size=6)
    logits = jax.jit(jaxserve.forward)(model, np.array(PROMPTS[:1]))
    np.testing.assert_allclose(logits[0], oracle_logits(oracle, PROMPTS[0]), atol=1e-4, rtol=0)
