"""No call holds up another, or takes memory out of proportion."""

import asyncio
import itertools
import time
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxserve
from jaxserve.engine.scheduling.data_parallel import DataParallelScheduler
from jaxserve.engine.scheduling.pages import PageCache, PoolKind
from jaxserve.engine.scheduling.scheduler import NO_DRAFTS, Sequence
from jaxserve.text.grammar_trial import trials
from tests.fixtures import ALL_LOGPROBS, cpu_engine, greedy, random_prompts, save_llama


class Device:
    def __init__(self, groups=1, slots=8, pages=500):
        caches = [PageCache([PoolKind(pages // groups)], 4) for _ in range(groups)]
        self.scheduler, self._first = (
            DataParallelScheduler(caches, slots // groups, 64, 64, NO_DRAFTS, 1),
            itertools.count(),
        )

    def call(self, caller, count, tokens, length=1):
        sequences = [
            Sequence([next(self._first)] * length, max_length=length + tokens, caller=caller) for _ in range(count)
        ]
        for sequence in sequences:
            self.scheduler.add(sequence)
        return sequences

    def run(self, steps):
        """Returns each caller's rows in the last step."""
        for _ in range(steps):
            batches = self.scheduler.schedule() or []
            rows = [row for batch in batches for row in batch.rows]
            for row in rows:
                row.sequence.tokens += [0] * row.yields_token
                if len(row.sequence.tokens) == row.sequence.max_length:
                    self.scheduler.end(row.sequence)
            if batches:
                self.scheduler.complete(batches)
        return Counter(row.sequence.caller for row in rows)


@pytest.mark.parametrize("groups", [1, 2])
def test_callers_share_the_slots(groups):
    device = Device(groups)
    device.call("big", 1000, 200)
    assert device.run(3) == {"big": 8}
    [small] = device.call("small", 1, 2)
    assert device.run(5) == {"big": 8} and small.ended
    device.call("second", 1000, 200)
    assert device.run(10) == {"big": 4, "second": 4}
    before = sum(group.preemptions for group in device.scheduler.schedulers)
    assert device.run(50) == {"big": 4, "second": 4}
    assert sum(group.preemptions for group in device.scheduler.schedulers) == before


def test_a_big_call_gives_up_pages_too():
    device = Device(slots=64, pages=40)
    big = device.call("big", 100, 40, length=16)
    device.run(3)
    [small] = device.call("small", 1, 2, length=30)
    device.run(8)
    assert small.ended and not any(sequence.ended for sequence in big)


def test_more_callers_than_slots_take_turns_in_order_without_preemption():
    device = Device(slots=2)
    for caller in "abc":
        device.call(caller, 1 + 2 * (caller == "a"), 1)
    assert [device.run(1) for _ in range(3)] == [{"a": 1, "b": 1}, {"c": 1, "a": 1}, {"a": 1}]
    assert device.scheduler.schedulers[0].preemptions == 0


@pytest.mark.slow
def test_a_small_call_passes_a_big_one_unless_they_are_one_caller(tiny):
    [prompt] = random_prompts([3])
    with cpu_engine(tiny[0], max_running_requests=4, max_total_tokens=512) as engine:
        alone = engine.generate(None, greedy(3), prompt)["output_ids"]
        for options, passes in (({}, True), ({"caller": "one"}, False)):
            big = engine.generate(None, {"n": 64, "max_new_tokens": 30}, prompt, stream=True, **options)
            assert engine.generate(None, greedy(3), prompt, **options)["output_ids"] == alone
            assert (engine.get_server_info()["queued_requests"] > 0) == passes
            assert {len(c["output_ids"]) for c in big if c["meta_info"]["finish_reason"]} == {30}
        seconds = engine.get_server_info()["seconds"]
    counts = {name: sum(histogram["counts"]) for name, histogram in seconds.items()}
    assert counts == {"queue": 131, "first_token": 131, "between_tokens": 128 * 29 + 3 * 2}
    assert 0 < seconds["queue"]["sum"] < seconds["first_token"]["sum"]


def test_logprobs_are_limited_by_their_product(engine):
    many = {"top_logprobs_num": 4, "token_ids_logprob": [1, 2, 3, 4, 5], **ALL_LOGPROBS}
    assert len(engine.generate(None, greedy(2, n=2), [1, 2, 3], max_logprobs=100, **many)) == 2
    with pytest.raises(jaxserve.InvalidArgumentError, match="120 logprobs, 20 for each of 6 tokens"):
        engine.generate(None, greedy(3, n=2), [1, 2, 3], max_logprobs=100, **many)
    open_ended = engine.generate(None, greedy(None), [1, 2, 3], max_logprobs=100, **many)
    assert open_ended["meta_info"]["finish_reason"] == {"type": "length", "length": 7}


def test_deltas_add_up_to_the_result(engine):
    options = {"top_logprobs_num": 2, **ALL_LOGPROBS}
    want, deltas = engine.generate(None, greedy(20), [1, 2, 3], **options), []
    for delta in engine.generate(None, greedy(20), [1, 2, 3], stream=True, **options).deltas():
        deltas.append(delta)
    assert [token for delta in deltas for token in delta["output_ids"]] == want["output_ids"]
    for name in (name for name in want["meta_info"] if name.endswith("_logprobs")):
        assert [entry for delta in deltas for entry in delta["meta_info"][name]] == want["meta_info"][name]


@pytest.fixture(scope="module")
def wordy(tmp_path_factory, smol_folder):
    """Random weights behind a real vocabulary."""
    save_llama(folder := tmp_path_factory.mktemp("wordy"), vocab_size=49_152, num_hidden_layers=1, hidden_size=8)
    options = {"max_running_requests": 8, "chunked_prefill_size": 8, "max_total_tokens": 2048}
    with jaxserve.Engine(folder, tokenizer_path=smol_folder, device="cpu", **options) as engine:
        yield engine


@pytest.mark.slow
@pytest.mark.optimized
def test_a_slow_grammar_delays_only_its_own_requests(wordy):
    def seconds():
        started = time.monotonic()
        assert len(wordy.generate("a", {"regex": "[0-9]{100}", "temperature": 0})["text"]) == 100
        return time.monotonic() - started

    slow = {"ebnf": 'root ::= x* "!"\nx ::= x x | [a-z ]', "n": 7, "temperature": 0, "logit_bias": {17: -100}}
    alone = min(seconds(), seconds())
    stream = wordy.generate("a", slow, stream=True)
    while len(next(stream)["output_ids"]) < 3:
        pass
    beside, tokens = seconds(), [len(chunk["output_ids"]) for chunk in itertools.islice(stream, 21)]
    stream.close()
    assert max(tokens) < 50 and beside < 5 * alone + 1
    assert all(set(chunk["text"]) <= set("abcdefghijklmnopqrstuvwxyz ") for chunk in stream)


@pytest.mark.slow
@pytest.mark.optimized
def test_samples_share_their_stop_ids(wordy):
    params = {"stop_token_ids": list(range(49_151)), "n": 64, "temperature": 0}
    wordy.generate(["a"], params)
    tracemalloc.start()
    try:
        assert len(wordy.generate(["a"] * 4, params)) == 256
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_plain_call_does_not_wait_for_grammars_to_compile(caller):
    async def beside_new_grammars():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        known = greedy(1, regex="a+")
        await caller.async_generate("a", known)
        with trials._lock:  # As while a slow one compiles.
            new = [asyncio.create_task(caller.async_generate("a", greedy(1, regex=f"wait{n}"))) for n in range(3)]
            for params in (greedy(1), known):
                await asyncio.wait_for(caller.async_generate("a", params), 60)
            assert not any(task.done() for task in new)
        await asyncio.gather(*new)

    asyncio.run(beside_new_grammars())
