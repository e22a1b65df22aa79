"""Engines with several features at once, against `forward`. See docs/combinations.md."""

import contextlib
import itertools
import os
import pickle
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import jaxserve
from tests.combinations import plan, traffic
from tests.combinations.calls import HOOKS, draw_calls, expected, scores_to_draw_by, trained_logprobs
from tests.combinations.checkpoints import set_up
from tests.compiling import always_looping, two_buckets
from tests.fixtures import logprobs_of

PLAN = plan.covering(start=plan.CHEAP)
QUICK = [case for case in PLAN if "One device" in case and "Llama" in case][:1]
IN_CI = [case for case in PLAN if "nnodes" not in case or case[0] in ("Gemma 3", "InternLM2", "Phi-3")]
"""Each host compiles for itself, so only some of those cases are here."""
TOLERANCE = 1e-4


def name_of(features):
    return ", ".join(features)


def on_two_hosts(options, buckets, calls, updates, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        options = options | {"dist_init_addr": f"127.0.0.1:{probe.getsockname()[1]}"}
    (file := folder / "work").write_bytes(pickle.dumps((options, buckets, calls, updates)))
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}

    def run(rank):
        command = [sys.executable, "-m", traffic.__name__, file, str(rank)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)

    with ThreadPoolExecutor() as threads:
        ranks = list(threads.map(run, range(2)))
    if any(rank.returncode for rank in ranks):
        raise RuntimeError("\n".join(rank.stderr for rank in ranks))
    return pickle.loads(file.with_suffix(".out").read_bytes())


def check(features, folder, seed=0, buckets=contextlib.nullcontext, **device):
    chance = random.Random(f"{features} {seed}")
    setup = set_up(features, folder, chance)
    print(setup.description)
    calls, updates = draw_calls(features, setup, chance), "Weight updates" in features
    options = setup.options | (device or {"device": "cpu"})
    if "nnodes" in features:
        results, info = on_two_hosts(options, buckets, calls, updates, folder)
    else:
        with buckets(), jaxserve.Engine(**options) as engine:
            for name, hooks in HOOKS.items() if "Hooks" in features else ():
                engine.load_hooks(name, hooks)
            results, info = traffic.serve(engine, calls, updates)
            if "Deterministic" in features:
                check_bits(setup, engine.model, calls, results)

    errors = {"logprobs": [], "draws": [], "states": [[0]]}
    for call, samples in zip(calls, results, strict=True):
        assert len(samples) == call.arguments["sampling_params"].get("n", 1)
        for sample, result in enumerate(samples):
            check_ending(call, result)
            for name, values in errors_of(setup, call.arguments, sample, result) if result["output_ids"] else ():
                errors[name].append(np.abs(values).ravel())
    for name, by_result in errors.items():
        values = np.concatenate(by_result)
        print(name, np.quantile(values, [0.5, 0.9, 1]))
        if "FP8 cache" in features:  # Now and then a value lies so near a tie that the two runs round it differently.
            assert np.quantile(values, 0.25) < TOLERANCE and max(map(np.median, by_result)) < 0.05, name
        else:
            assert values.max() < TOLERANCE, name

    assert info["preemptions"] > 0 and info["running_requests"] == info["queued_requests"] == 0
    assert any(samples[0]["meta_info"]["finish_reason"]["type"] == "abort" for samples in results)
    if features[3] != "No draft":
        assert results[-1][0]["meta_info"]["spec_accept_length"] >= 1 + 0.2 * (features[3] != "NGRAM")


def check_bits(setup, model, calls, results):
    for call, samples in zip(calls, results, strict=True):
        for result in samples if "input_ids" in call.arguments else ():
            if result["output_ids"]:
                got, want = logprobs_of(result), trained_logprobs(setup, model, call.arguments, result["output_ids"])
                np.testing.assert_array_equal(got.astype(np.float32), np.asarray(want)[-len(got) :])


def check_ending(call, result):
    params, ending = call.arguments["sampling_params"], result["meta_info"]["finish_reason"]
    if ending["type"] == "abort":
        assert call.aborted, ending
    elif "regex" in params:
        assert ending["type"] == "stop"
    else:
        assert len(result["output_ids"]) == params["max_new_tokens"]


def errors_of(setup, arguments, sample, result):
    outputs, meta = result["output_ids"], result["meta_info"]
    logits, states, ids = expected(setup, arguments, outputs)
    targets, got = np.array([*ids[1:], outputs[-1]]), logprobs_of(result)
    known = targets[-len(got) :] < logits.shape[1]  # An image's tokens have no logprobs.
    want = scipy.special.log_softmax(logits, 1)[np.arange(len(ids)), targets % logits.shape[1]][-len(got) :]
    assert len(got) == (len(ids) if "logprob_start_len" in arguments else len(outputs))
    yield "logprobs", got[known].astype(float) - want[known]
    scores = scores_to_draw_by(logits, arguments["sampling_params"], sample, meta["prompt_tokens"], outputs)
    yield "draws", np.minimum(scores.max(1) - scores[np.arange(len(outputs)), outputs], 100)
    for option, field in (("return_hidden_states", "hidden_states"), ("capture", "captured")):
        for key in arguments.get(option, ()):
            yield "states", (meta[field][key] - states[key]) / np.abs(states[key]).max()


def test_the_manual_has_the_same_tables():
    page = (Path(__file__).parents[2] / "docs" / "combinations.md").read_text().replace("`", "")
    tables = [[line[2:-2].split(" | ") for line in part.splitlines()] for part in page.split("\n\n") if part[0] == "|"]
    kinds, refusals = (rows[2:] for rows in tables[:2])
    assert {kind: features.split(", ") for kind, features in kinds} == plan.KINDS
    assert [(feature, others.split(", "), by) for feature, others, by, _ in refusals] == plan.REFUSALS


def test_the_plan_has_every_pair_that_is_not_refused():
    covered = set().union(*map(plan.pairs_of, PLAN))
    kinds = [plan.FAMILIES, plan.WEIGHTS, plan.DEVICES, plan.DRAFTS]
    every = plan.pairs_of(sum(kinds, plan.SWITCHES)) - set().union(*map(plan.pairs_of, kinds))
    by_two_rows = itertools.product(("EAGLE", "Images"), ("ep_size", "Ragged exchange"))
    by_two_rows = [*by_two_rows, ("Images", "NEXTN"), ("Images", "EAGLE"), ("Replicas", "dp_size")]
    assert every - covered == set(map(frozenset, [*plan.REFUSED, *by_two_rows]))


@pytest.mark.parametrize("features", PLAN + plan.NEW_BLOCKS, ids=name_of)
@pytest.mark.quick_for(features=QUICK)
@pytest.mark.ci_for(features=IN_CI + plan.NEW_BLOCKS)
def test_a_planned_engine_follows_forward(features, tmp_path, pytestconfig):
    crosses = "One device" in features or pytestconfig.getoption("exhaustive")
    check(features, tmp_path, buckets=traffic.crossing_an_edge if crosses else traffic.compiling_less)


@pytest.mark.slow
def test_an_engine_that_loops_follows_forward(tmp_path):
    with traffic.compiling_less(), always_looping(2) as taken:
        check(("Llama", "Floats", "One device", "No draft", "Grammars"), tmp_path)
    assert 2 in taken


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.every_bucket
def test_a_drawn_engine_follows_forward(draw, tmp_path):
    print(features := plan.drawn(draw))
    check(features, tmp_path, draw)


@pytest.mark.gpu
@pytest.mark.parametrize("features", plan.on_one_gpu(), ids=name_of)
def test_a_planned_engine_on_the_tuned_kernels(features, tmp_path):
    with two_buckets():  # One takes the kernels for decoding, and the other those for prompts.
        check(features, tmp_path, device="cuda", kernel_backend="tuned")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Llama", "Qwen3.5"])
def test_an_engine_that_loops_on_the_tuned_kernels(family, tmp_path):
    tuned = {"device": "cuda", "kernel_backend": "tuned"}
    with two_buckets(), always_looping(2) as taken:  # On pages so small, a snapshot would always be due.
        check((family, "Floats", "One device", "No draft"), tmp_path, **tuned, disable_radix_cache=family != "Llama")
    assert 2 in taken


@pytest.mark.parametrize("pair", plan.REFUSED, ids=name_of)
@pytest.mark.slow
def test_a_listed_pair_is_refused(pair, tmp_path):
    features, chance = plan.smallest_with(pair), random.Random(0)
    setup = set_up(features, tmp_path, chance)
    calls, options = draw_calls(features, setup, chance), setup.options | {"device": "cpu"}
    causes = {"NEXTN": "no NextN", "GGUF": "architecture", "EAGLE": "does not fit", "Ragged exchange": "is dense"}
    cause = (causes | {"Replicas": "dp_size"}).get(pair[0], pair[0])
    if plan.REFUSED[pair] == "Engine":
        options |= {"dist_init_addr": "127.0.0.1:1"} if "nnodes" in pair else {}
        with pytest.raises(jaxserve.JaxserveError, match=cause):
            jaxserve.Engine(**options)
    else:
        with jaxserve.Engine(**options) as engine, pytest.raises(jaxserve.InvalidArgumentError, match="only text"):
            engine.generate(
                input_ids=[1], image_data=next(filter(None, (c.arguments.get("image_data") for c in calls)))
            )
