"""Compiling while steps run, which on a CPU only these tests turn on."""

import threading
import time

import pytest

from jaxserve.engine import limits
from jaxserve.engine.scheduling.pacing import Pacer
from jaxserve.engine.step import catalogue
from jaxserve.engine.step.catalogue import CompiledPrograms
from jaxserve.engine.step.programs import sampling, trunk
from jaxserve.engine.step.runner import Runner
from tests.fixtures import assert_follows_oracle, cpu_engine, greedy, random_prompts

OPTIONS = {"chunked_prefill_size": 512, "max_running_requests": 8, "max_total_tokens": 1024}


@pytest.fixture
def compiler(monkeypatch):
    """Gives an event, without which only the first programs are compiled, and the bucket of every step."""
    allowed, buckets, build, dispatch = threading.Event(), [], CompiledPrograms._build, Runner.dispatch

    def held(programs, program, size, variant, patient):
        assert not patient or allowed.wait(60)
        return build(programs, program, size, variant, patient)

    monkeypatch.setattr(catalogue, "compiles_in_background", lambda _: True)
    monkeypatch.setattr(catalogue, "ALL", (trunk.TRUNK, sampling.LOGITS, sampling.DRAW_GREEDY, sampling.DRAW))
    monkeypatch.setattr(catalogue.CompiledPrograms, "_build", held)
    monkeypatch.setattr(
        limits, "_up_to", lambda largest, _: [size for size in (1, 8, 256) if size < largest] + [largest]
    )
    monkeypatch.setattr(Runner, "dispatch", lambda *given: buckets.append(given[1]["tokens"]) or dispatch(*given))
    yield allowed, buckets
    allowed.set()


def settled(engine):
    deadline = time.monotonic() + 60
    while (info := engine.get_server_info())["programs_pending"]:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return info


@pytest.mark.slow
def test_requests_are_served_while_their_buckets_compile(tiny, compiler, monkeypatch):
    (folder, oracle), (allowed, buckets), prompts = tiny, compiler, random_prompts([200, 150, 3])
    made, create = [], CompiledPrograms.__init__
    monkeypatch.setattr(CompiledPrograms, "__init__", lambda *given: made.append(0) or create(*given))
    with cpu_engine(folder, **OPTIONS) as engine:
        engine.generate(None, greedy(2), prompts[2])
        assert buckets == [256, 1] and settled(engine)["programs"] == 8
        assert len(made) == 1, "What was compiled while the weights loaded is kept."
        for want in ({256}, {512, 8}):
            buckets.clear()
            engine.flush_cache()
            results = engine.generate(None, greedy(4), prompts, return_logprob=True)
            assert {*buckets} - {1} == want
            for prompt, result in zip(prompts, results, strict=True):
                assert_follows_oracle(oracle, prompt, result)
            allowed.set()
            settled(engine)


@pytest.mark.slow
def test_a_shutdown_drops_what_has_not_begun(tiny, compiler, monkeypatch):
    monkeypatch.setattr(catalogue, "_THREADS", 1)
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")
    engine = cpu_engine(tiny[0], **OPTIONS)
    engine.generate(None, greedy(1), [[1], [2]])
    programs = engine._served.worker.runner.programs
    assert programs.pending > 3
    threading.Timer(0.3, compiler[0].set).start()
    engine.shutdown()
    assert programs.compilations <= 9 and "jaxserve-compile" not in [each.name for each in threading.enumerate()]


@pytest.mark.slow
def test_loops_are_compiled_only_for_steps_that_last_and_only_so_many(tiny, compiler, monkeypatch):
    monkeypatch.setattr(Pacer, "steps", lambda *_: 2)
    monkeypatch.setattr(catalogue, "_STEPS_BEFORE_A_LOOP", 20)
    monkeypatch.setattr(catalogue, "_MOST_LOOPS", 1)
    compiler[0].set()
    with cpu_engine(tiny[0], **OPTIONS) as engine:

        def programs_after(params):
            engine.generate(None, params, [1, 2, 3])
            return settled(engine)["programs"]

        programs_after(greedy(2))
        usual = programs_after(greedy(2))
        for _ in range(3):
            assert programs_after(greedy(12)) == programs_after(greedy(12) | {"temperature": 1}) == usual
        assert programs_after(greedy(30)) == programs_after(greedy(30) | {"temperature": 1}) == usual + 1
