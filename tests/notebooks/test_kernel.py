"""The engine inside a real kernel: its running loop, its interrupts and its displays."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from nbclient.exceptions import CellExecutionError

from tests.fixtures import oracle_logits, save_llama
from tests.notebooks.kernel import start_kernel

pytestmark = pytest.mark.slow

SETUP = """
import asyncio, gc, os, pathlib, threading, time
from concurrent.futures import ThreadPoolExecutor
import jax, jaxserve

def start():
    return jaxserve.Engine("model", skip_tokenizer_init=True, max_running_requests=2, max_total_tokens=2**14)

def ask(engine):
    return engine.generate(None, greedy, [5, 6, 7])["output_ids"]

def census():
    gc.collect()
    return len(jax.live_arrays()), threading.active_count()

def busy():
    info = engine.get_server_info()
    return info["running_requests"] + info["queued_requests"] + info["pages_in_use"]

def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)

greedy = {"temperature": 0, "max_new_tokens": 8}
engine = start()
"""
ENDLESS = """
def signal_when_under_way(steps=engine.get_server_info()["steps"]):
    wait_until(lambda: engine.get_server_info()["steps"] > steps + 20)
    time.sleep(1.5)  # The bar appears after a second.
    pathlib.Path("under way").touch()

threading.Thread(target=signal_when_under_way).start()
engine.generate(None, greedy | {"max_new_tokens": 250}, [[1, 2, 3]] * 5000)
"""


def test_the_engine_behaves_in_a_kernel(tmp_path):
    oracle, ids = save_llama(tmp_path / "model"), [5, 6, 7]
    for _ in range(8):
        ids.append(int(oracle_logits(oracle, ids)[-1].argmax()))
    want = str(ids[3:])

    with start_kernel(tmp_path) as kernel:
        kernel.run(SETUP)
        assert kernel.shown("asyncio.get_running_loop(); ask(engine)") == want
        assert kernel.shown("(await engine.async_generate(None, greedy, [5, 6, 7]))['output_ids']") == want
        kernel.run("with ThreadPoolExecutor(1) as pool:\n    other = pool.submit(start).result()")
        assert kernel.shown("ask(other)") == kernel.shown("ask(engine)") == want
        kernel.run("other.shutdown(); before = census()")
        assert kernel.shown("engine = start(); ask(engine)") == want  # As when a cell is run twice.
        kernel.run("wait_until(lambda: census() == before)")

        def interrupt(process):
            deadline = time.monotonic() + 120
            while not (tmp_path / "under way").exists() and time.monotonic() < deadline:
                time.sleep(0.02)
            os.kill(process, signal.SIGINT)

        with ThreadPoolExecutor(1) as thread, pytest.raises(CellExecutionError, match="KeyboardInterrupt"):
            thread.submit(interrupt, int(kernel.shown("os.getpid()")))
            kernel.run(ENDLESS)
        bar = kernel.client.nb.cells[-1].outputs[0].data
        assert "application/vnd.jupyter.widget-view+json" in bar and re.match("Generating: .*/5000", bar["text/plain"])
        assert kernel.shown("ask(engine)") == want
        kernel.run("wait_until(lambda: not busy())")

        assert kernel.shown("engine") == "<Engine model: float32 on cpu, context 256>"
        result = "engine.generate(None, greedy | {'max_new_tokens': 200}, [5], return_hidden_states=True)"
        for source in (result, f"[{result}]"):
            shown = kernel.shown(source)
            assert "200 in all" in shown and "<float32[200, 48]>" in shown and len(shown) < 600
        assert "shut down" in kernel.shown("engine.shutdown(); engine")

        kernel.run("before, kept = census(), []")
        for _ in range(5):
            assert kernel.shown("kept.append(start()); ask(kept[-1])") == want
            kernel.run("assert census()[0] > before[0]; kept[-1].shutdown()")
        assert kernel.shown("census()") == kernel.shown("before")
