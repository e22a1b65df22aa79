import jax
import numpy as np
import pytest
import scipy.stats
import torch
import transformers

from jaxserve.api.sampling_params import SamplingParams
from jaxserve.engine.step.programs import sampling
from tests.fixtures import ALL_LOGPROBS, CRAMPED, cpu_engine, greedy, oracle_logits, oracle_logprobs, random_prompts

FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_k": 10**6},
    {"top_p": 0.7},
    {"top_p": 0.9, "temperature": 1.7},
    {"min_p": 0.1, "temperature": 0.8},
    {"top_k": 12, "top_p": 0.8, "min_p": 0.02},
]


def exact_distribution(logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """What transformers' filters all keep, each applied to the tempered logits."""
    scores = torch.tensor(logits, dtype=torch.float64)[None] / temperature
    kept = torch.ones_like(scores, dtype=torch.bool)
    for warper, value in (
        (transformers.TopKLogitsWarper, top_k),
        (transformers.TopPLogitsWarper, top_p),
        (transformers.MinPLogitsWarper, min_p),
    ):
        if value is not None:
            kept &= warper(value)(None, scores).isfinite()
    return scores.masked_fill(~kept, -torch.inf).softmax(-1)[0].numpy()


def controls(rows):
    """From (params, seed, sample, position) for each row."""
    return np.array(
        [
            [0, position, 0, *sampling.pack_settings(SamplingParams(**p), seed, sample, 1)]
            for p, seed, sample, position in rows
        ],
        np.int32,
    )


@jax.jit
def draw(logits, packed):
    return sampling.draw(
        np.zeros(1, np.int32) + 0 * packed[0, :1], sampling.truncate(logits, packed), packed, random=True
    )[1]


@pytest.mark.parametrize("counts", [True, False])
def test_filters_keep_what_transformers_keeps(counts):
    filters = [params for params in FILTERS if counts or "top_k" not in params]
    logits = np.random.default_rng(0).normal(0, 3, (len(filters), 5000)).astype(np.float32)
    packed = controls([(params, 0, 0, 0) for params in filters])
    kept = np.isfinite(jax.jit(sampling.truncate, static_argnums=2)(logits, packed, counts))
    for row, params in enumerate(filters):
        np.testing.assert_array_equal(kept[row], exact_distribution(logits[row], **params) > 0, err_msg=str(params))


@pytest.mark.parametrize("counts", [True, False])
def test_top_p_at_any_scale_and_beside_rows_without_it(counts):
    filters = [{"top_p": p, "temperature": t} for p in (1e-9, 0.3, 0.99) for t in (1e-4, 0.05, 1.0, 1e5)]
    logits = np.random.default_rng(2).normal(20, 3, (len(filters) + 3, 500)).astype(np.float32)
    logits[:, :100], logits[:, 100] = -np.inf, -1e30
    logits[-1, 101:] = 7
    packed = controls([(params, 0, 0, 0) for params in (*filters, {}, {"temperature": 0.01}, {"top_p": 0.5})])
    kept = np.isfinite(jax.jit(sampling.truncate, static_argnums=2)(logits, packed, counts))
    for row, params in enumerate(filters):
        np.testing.assert_array_equal(kept[row], exact_distribution(logits[row], **params) > 0, err_msg=str(params))
    assert kept[-3:-1, 100:].all(), "Without top_p, even a token with no mass stays."
    assert np.flatnonzero(kept[-1]).tolist() == list(range(101, 500)), "Ties stay together."


@pytest.mark.parametrize("params", FILTERS, ids=str)
def test_draws_follow_the_exact_distribution(params):
    """Each quarter varies one of the things that a draw depends on."""
    logits = np.random.default_rng(1).normal(0, 1.2, 30).astype(np.float32)
    want = exact_distribution(logits, **params)
    for key in (lambda i: (i, 0, 0), lambda i: (i << 32, 0, 0), lambda i: (5, i, 0), lambda i: (5, 0, i)):
        counts = np.bincount(
            draw(np.tile(logits, (3000, 1)), controls([(params, *key(i)) for i in range(3000)])), minlength=30
        )
        assert not counts[want == 0].any()
        assert scipy.stats.chisquare(counts[want > 0], 3000 * want[want > 0]).pvalue > 1e-4


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_is_flagged_alone(bad):
    logits = np.zeros((3, 30), np.float32)
    logits[:2, 7], logits[2, 9] = bad, 50
    tokens = draw(logits, controls([({"top_p": 0.5}, 0, 0, 0), ({"temperature": 0}, 0, 0, 0), ({}, 0, 0, 0)]))
    assert tokens.tolist() == [sampling.NOT_FINITE, sampling.NOT_FINITE, 9]


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("temperature", [0, 1e-6, 1, 1e30])
def test_the_draw_finds_one_bad_logit_anywhere(temperature, device):
    logits = np.random.default_rng(0).normal(0, 3, (8, 40_000)).astype(np.float32)
    logits[:6, 11] = 1e36  # It overflows at a low temperature, and must not hide what comes after it.
    logits[range(5), [0, 20_001, 39_999, 20_001, 39_999]] = [np.nan] * 3 + [np.inf] * 2
    logits[6:], logits[7, 123] = -np.inf, -5
    inputs = (np.zeros(1, np.int32), logits, controls([({"temperature": temperature}, 0, 0, 0)] * 8))
    inputs = jax.device_put(inputs, jax.devices(device)[0])
    _, tokens = jax.jit(sampling.draw, static_argnames="random")(*inputs, random=temperature > 0)
    assert tokens.tolist() == [*[sampling.NOT_FINITE] * 5, 11, sampling.NOT_FINITE, 123]


def penalized_greedy(
    model, prompt, count, frequency_penalty=0, presence_penalty=0, repetition_penalty=1.0, logit_bias=None
):
    output = []
    for _ in range(count):
        logits = torch.tensor(oracle_logits(model, prompt + output)[-1:])
        logits = transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty)(
            torch.tensor([prompt + output]), logits
        )[0]
        for token in set(output):
            logits[token] -= frequency_penalty * output.count(token) + presence_penalty
        for token, amount in (logit_bias or {}).items():
            logits[int(token)] += amount
        output.append(int(logits.argmax()))
    return output


@pytest.mark.slow
@pytest.mark.every_bucket
def test_penalties_and_bias_in_one_batch_with_preemption(tiny, engine):
    favoured = {"3": 4.0, 9: 4.5, 20: 5}
    cases = [
        {"frequency_penalty": 0.4, "logit_bias": favoured},
        {"presence_penalty": 1.9, "logit_bias": favoured},
        {"frequency_penalty": -0.7},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.6},
        {"logit_bias": favoured},
        {},
    ]
    prompts = random_prompts([20] * len(cases))
    for order in (1, -1):  # The second time, slots hold what other requests left.
        results = engine.generate(None, [greedy(30, **case) for case in cases[::order]], prompts[::order])
        for prompt, case, result in zip(prompts, cases, results[::order], strict=True):
            assert result["output_ids"] == penalized_greedy(tiny[1], prompt, 30, **case), case
    assert engine.get_server_info()["preemptions"] > 0


def test_stop_ids_are_masked_before_min_new_tokens(engine):
    result = engine.generate(None, greedy(20, min_new_tokens=5, stop_token_ids=[7], logit_bias={7: 100}), [1, 2])
    assert result["output_ids"].index(7) == 5
    assert result["meta_info"]["finish_reason"] == {"type": "stop", "matched": 7}


def test_a_seed_does_not_depend_on_neighbours_or_preemption(engine):
    params = {"seed": 7, "max_new_tokens": 32, "top_p": 0.95}
    alone = engine.generate(None, params, [5, 6, 7])["output_ids"]
    crowd = engine.generate(None, [{"max_new_tokens": 32}] * 5 + [params], [*random_prompts([9] * 5), [5, 6, 7]])
    assert engine.get_server_info()["preemptions"] > 0
    assert crowd[-1]["output_ids"] == alone

    samples = [[r["output_ids"] for r in engine.generate(None, {**params, "n": 8}, [5, 6, 7])] for _ in range(2)]
    assert samples[0] == samples[1] and samples[0][0] == alone
    assert len(set(map(tuple, samples[0]))) == 8


def test_unseeded_requests_differ_and_follow_random_seed(tiny):
    def run(seed):
        with cpu_engine(tiny[0], random_seed=seed, **CRAMPED) as engine:
            return [result["output_ids"] for result in engine.generate(None, {"max_new_tokens": 8}, [[1], [1]])]

    first = run(3)
    assert first == run(3) != run(4)
    assert first[0] != first[1]


def test_top_and_chosen_logprobs_on_both_sides(tiny):
    [prompt], watched = random_prompts([90]), list(range(150, 10, -2))
    with cpu_engine(tiny[0], chunked_prefill_size=80, max_running_requests=2) as engine:  # Several blocks in a chunk.
        result, plain = engine.generate(
            None,
            greedy(4),
            [prompt, [1]],
            return_logprob=[True, False],
            logprob_start_len=[3, -1],
            top_logprobs_num=[5, 0],
            token_ids_logprob=[watched, None],
        )
        last = engine.generate(None, greedy(0), prompt, return_logprob=True, logprob_start_len=89)["meta_info"]
    meta, want = result["meta_info"], oracle_logprobs(tiny[1], prompt + result["output_ids"][:-1])[2:]
    top = np.array([[entry[:2] for entry in row] for row in meta["input_top_logprobs"] + meta["output_top_logprobs"]])
    np.testing.assert_array_equal(top[..., 1], np.argsort(-want)[:, :5])
    np.testing.assert_allclose(top[..., 0], -np.sort(-want)[:, :5], atol=1e-4)
    picked = np.array(
        [[entry[:2] for entry in row] for row in meta["input_token_ids_logprobs"] + meta["output_token_ids_logprobs"]]
    )
    assert (picked[..., 1] == watched).all()
    np.testing.assert_allclose(picked[..., 0], want[:, watched], atol=1e-4)
    assert "output_token_logprobs" not in plain["meta_info"]
    assert last["cached_tokens"] == 80
    assert last["input_token_logprobs"] == [(pytest.approx(want[86, prompt[89]], abs=1e-4), prompt[89], None)]


def test_sampled_logprobs_are_those_after_the_filters(tiny, engine):
    params = {"temperature": 0.7, "top_k": 4}
    result = engine.generate(
        None,
        {**params, "max_new_tokens": 1, "logprobs_mode": "sampled"},
        [4, 5],
        token_ids_logprob=list(range(160)),
        **ALL_LOGPROBS,
    )
    got = np.exp([entry[0] for entry in result["meta_info"]["output_token_ids_logprobs"][0]])
    np.testing.assert_allclose(got, exact_distribution(oracle_logits(tiny[1], [4, 5])[-1], **params), atol=1e-5)
