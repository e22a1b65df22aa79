"""Aborts, failures, queues, threads and event loops."""

import asyncio
import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import psutil
import pytest

import jaxserve
from jaxserve.api.results import aborted
from tests.encoders import save_bert
from tests.fixtures import CRAMPED, cpu_engine, greedy, random_prompts, wait_until_idle


def reason(result):
    return result["meta_info"]["finish_reason"]["type"]


def test_the_next_step_is_dispatched_before_the_last_is_read(engine, gate):
    gate.close_after(4)
    stream = engine.generate(None, greedy(10), [1], stream=True)
    gate.wait_until_blocked()
    assert engine.get_server_info()["steps"] == 3  # Four are dispatched, and the fifth is on its way.
    gate.open()
    assert len(list(stream)[-1]["output_ids"]) == 10


@pytest.mark.parametrize(("steps", "stage"), [(1, "prefill"), (9, "decode")])
def test_abort_while_queued_and_running(engine, gate, steps, stage):
    gate.close_after(steps)
    stream = engine.generate(None, greedy(60), random_prompts([50, 100]), rid=["running", "queued"], stream=True)
    gate.wait_until_blocked()
    assert engine.get_server_info()["queued_requests"] == 1
    with pytest.raises(ValueError, match="rid is 5"):
        engine.abort(5)
    for rid in ("running", "queued", "unknown"):
        engine.abort(rid)
    gate.open()
    last = {chunk["index"]: chunk for chunk in stream}
    assert [reason(last[index]) for index in (0, 1)] == ["abort", "abort"]
    assert bool(last[0]["output_ids"]) == (stage == "decode")
    assert wait_until_idle(engine)["steps"] == steps + 1


@pytest.mark.parametrize("how", ["drop", "close"])
def test_a_stream_that_is_let_go_aborts_its_request(engine, gate, how):
    gate.close_after(2)
    stream = engine.generate(None, greedy(100), [1], rid="a", stream=True)
    gate.wait_until_blocked()
    stream = stream.close() if how == "close" else None
    gate.open()
    assert len(engine.generate(None, greedy(2), [1], rid="a")["output_ids"]) == 2
    assert wait_until_idle(engine)["steps"] == 5


def test_an_unread_stream_keeps_only_its_latest_chunk(engine):
    stream = engine.generate(None, greedy(50), [1], stream=True)
    wait_until_idle(engine)
    assert [len(chunk["output_ids"]) for chunk in stream] == [50]


def test_a_second_live_rid_is_an_error(engine, gate):
    gate.close_after(1)
    stream = engine.generate(None, greedy(100), [1], rid="a", stream=True)
    gate.wait_until_blocked()
    with pytest.raises(ValueError, match="rid 'a'"):
        engine.generate(None, greedy(1), [[1], [2]], rid=["b", "a"])
    with pytest.raises(ValueError, match="no other prompt or sample has"):
        engine.generate(None, [greedy(1, n=2), greedy(1)], [[1], [2]], rid=["c", "c_0"])
    samples = engine.generate(None, greedy(1, n=2), [1], rid="d", stream=True)
    with pytest.raises(ValueError, match="rid 'd_1'"):
        engine.generate(None, greedy(1), [1], rid="d_1")
    samples.close()
    gate.open()
    assert reason(list(stream)[-1]) == "length"


def test_max_queued_requests_refuses_new_calls_but_never_cuts_a_list(tiny, gate):
    with cpu_engine(tiny[0], max_queued_requests=2, **CRAMPED) as engine:
        gate.close_after(0)
        stream = engine.generate(None, greedy(2), random_prompts([8] * 30), stream=True)
        gate.wait_until_blocked()
        with pytest.raises(jaxserve.QueueFullError, match="max_queued_requests is 2"):
            engine.generate(None, greedy(1), [1])
        gate.open()
        assert sum(chunk["meta_info"]["finish_reason"] is not None for chunk in stream) == 30
        assert reason(engine.generate(None, greedy(1), [1])) == "length"


def test_a_failed_step_ends_every_call_with_its_cause(engine, gate):
    gate.close_after(2)
    with ThreadPoolExecutor(3) as threads:
        stream = engine.generate(None, greedy(50), [1], stream=True)
        gate.wait_until_blocked()
        calls = [
            threads.submit(engine.generate, None, greedy(50), [2]),
            threads.submit(list, stream),
            threads.submit(engine.flush_cache),
        ]
        gate.open(MemoryError("RESOURCE_EXHAUSTED: out of memory"))
        for call in [*calls, threads.submit(engine.generate, None, greedy(1), [3])]:
            with pytest.raises(jaxserve.EngineError, match="out of memory Lower mem_fraction_static") as caught:
                call.result(timeout=30)
            assert isinstance(caught.value.__cause__, MemoryError)


def test_an_interrupt_aborts_the_call_and_the_next_one_works(engine, gate, monkeypatch):
    want = engine.generate(None, greedy(5), [1])["output_ids"]

    class Interrupted(threading.Event):
        def wait(self, timeout=None):
            gate.wait_until_blocked()
            raise KeyboardInterrupt

    gate.close_after(2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading, "Event", Interrupted)
        engine.generate(None, greedy(100), [1])
    gate.open()
    assert wait_until_idle(engine)["steps"] == 5 + 3
    assert engine.generate(None, greedy(5), [1])["output_ids"] == want


def test_async_forms_and_plain_calls_inside_a_loop(engine, gate):
    prompts = random_prompts([4, 9, 13])
    want = [result["output_ids"] for result in engine.generate(None, greedy(8), prompts)]

    async def main():
        results = await asyncio.gather(*(engine.async_generate(None, greedy(8), prompt) for prompt in prompts))
        chunks = [chunk async for chunk in await engine.async_generate(None, greedy(8), prompts[0], stream=True)]
        assert [result["output_ids"] for result in results] == want
        assert chunks[-1]["output_ids"] == engine.generate(None, greedy(8), prompts[0])["output_ids"] == want[0]

        gate.close_after(2)
        steps = engine.get_server_info()["steps"]
        task = asyncio.create_task(engine.async_generate(None, greedy(100), [1]))
        await asyncio.to_thread(gate.wait_until_blocked)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        gate.open()
        assert wait_until_idle(engine)["steps"] == steps + 3

    for _ in range(2):
        asyncio.run(main())


def test_async_chat(smol):
    async def main():
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        return [chunk["text"] async for chunk in await smol.async_chat(messages, {"temperature": 0}, stream=True)]

    assert asyncio.run(main())[-1] == "The capital of France is Paris."


def test_shutdown_aborts_what_runs_and_refuses_more(engine, gate):
    gate.close_after(1)
    stream = engine.generate(None, greedy(120), [1], stream=True)
    gate.wait_until_blocked()
    threading.Timer(0.2, gate.open).start()
    engine.shutdown()
    assert list(stream)[-1]["meta_info"]["finish_reason"] == aborted("shutdown", "The engine was shut down.")
    with pytest.raises(jaxserve.EngineError, match="shut down"):
        engine.generate(None, greedy(1), [1])


@pytest.mark.slow
def test_memory_and_threads_come_back(tiny):
    def use(shut_down):
        engine = cpu_engine(tiny[0], **CRAMPED)
        engine.generate(None, greedy(3, presence_penalty=1), [1])
        return (engine.shutdown(), engine) if shut_down else None

    def census():
        gc.collect()
        return len(jax.live_arrays("cpu")), threading.active_count()

    use(True)
    before = census()
    with ThreadPoolExecutor(1) as thread:  # An engine needs no main thread.
        kept = list(thread.map(use, [True, False, True, False, True]))
    assert census() == before, kept


@pytest.mark.parametrize("kind", ["decoder", "encoder"])
@pytest.mark.quick_for(kind=["encoder"])
@pytest.mark.slow
def test_compiled_programs_are_freed_at_shutdown(kind, tiny, tmp_path, monkeypatch):
    """On a CPU each holds hundreds of memory maps, and a process that reaches the system's limit crashes."""
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")  # A program from the disk never enters JAX's own caches.
    save_bert(tmp_path)

    def use():
        with cpu_engine(tiny[0], **CRAMPED) if kind == "decoder" else cpu_engine(tmp_path) as engine:
            engine.generate(None, greedy(2), [1]) if kind == "decoder" else engine.encode(input_ids=[1])
            assert engine.get_server_info()["compilations"] > 0
        return engine

    def programs():
        gc.collect()
        return len(jax.devices("cpu")[0].client.live_executables())

    use()
    before, kept = programs(), use()
    assert programs() <= before, kept


def test_an_idle_engine_gives_freed_memory_back(tiny):
    def resident():
        return psutil.Process().memory_info().rss

    with cpu_engine(tiny[0], **CRAMPED) as engine:
        engine.generate(None, greedy(2), [1])
        blocks = [b"x" * 50_000 for _ in range(20_000)]
        full, deadline = resident(), time.monotonic() + 30
        del blocks[1::2]  # Half a gigabyte, in holes that the allocator would keep.
        engine.generate(None, greedy(2), [1])
        while resident() > full - 3e8:
            assert time.monotonic() < deadline
            time.sleep(0.1)


@pytest.mark.slow
def test_a_script_without_shutdown_or_pytorch_exits(tiny):
    script = f"""
import sys
sys.modules["torch"] = None
import jaxserve
from jaxserve.api.results import aborted
engine = jaxserve.Engine({str(tiny[0])!r}, skip_tokenizer_init=True, device="cpu", **{CRAMPED})
stream = engine.generate(input_ids=[1], sampling_params={{"n": 500}}, stream=True)
print(len(next(stream)["output_ids"]) > 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
