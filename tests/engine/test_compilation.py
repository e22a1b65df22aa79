import logging

import jax
import numpy as np
import pytest

from jaxserve.engine.step import compile_cache
from jaxserve.engine.step.programs.sampling import LOGITS
from jaxserve.engine.step.programs.trunk import TRUNK
from tests.compiling import jax_setting
from tests.fixtures import CRAMPED, cpu_engine, edit_json, greedy, random_prompts

pytestmark = pytest.mark.every_bucket


@pytest.mark.slow
def test_nothing_compiles_after_warmup(tiny, compilations, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")
    random = np.random.default_rng(0)
    with cpu_engine(
        tiny[0], page_size=2, chunked_prefill_size=32, max_running_requests=12, max_total_tokens=600
    ) as engine:
        programs = engine.warmup()["programs"]
        assert compilations
        compilations.clear()
        prompts, arrays = random_prompts(range(1, 201)), []
        while prompts:
            batch = [
                prompts.pop(random.integers(len(prompts))) for _ in range(min(random.choice([1, 3, 20]), len(prompts)))
            ]
            choices = {
                "temperature": random.uniform(0, 2),
                "top_p": random.uniform(0.1, 1),
                "top_k": int(random.integers(1, 99)),
                "min_p": random.uniform(0, 0.2),
                "frequency_penalty": random.uniform(-1, 1),
                "repetition_penalty": random.uniform(0.5, 2),
                "logit_bias": dict.fromkeys(range(random.integers(50)), 1.0),
                "logprobs_mode": "sampled",
            }
            params = greedy(3) | {name: value for name, value in choices.items() if random.random() < 0.4}
            options = {
                "logprob_start_len": 0,
                "top_logprobs_num": int(random.integers(20)),
                "token_ids_logprob": list(range(random.integers(1, 150))),
            }
            engine.generate(None, params, batch, return_logprob=True, **options)
            engine.generate(None, params, batch)  # From the prefix cache, where it still has them.
            arrays.append(len(jax.live_arrays("cpu")))
        assert not compilations
        assert engine.get_server_info()["programs"] == programs
        assert max(arrays) - min(arrays) < 20


def test_a_small_step_writes_over_the_last_results(engine):
    engine.generate(None, greedy(2), [1])
    program = engine._served.worker.runner.programs.get(LOGITS, 1)
    assert program.memory_analysis().alias_size_in_bytes == 4 * engine.model.config.vocab_size


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
@pytest.mark.optimized
def test_a_step_does_not_grow_with_the_pool_or_the_context(tiny, dtype):
    def scratch_bytes(tokens):
        overrides = {"max_position_embeddings": tokens}
        with cpu_engine(tiny[0], dtype=dtype, max_total_tokens=tokens, json_model_override_args=overrides) as engine:
            programs = engine._served.worker.runner.programs
            return np.array([programs.get(TRUNK, size).memory_analysis().temp_size_in_bytes for size in (1, 8)])

    # A copy of a pool, or a gather as wide as the page table, would need megabytes more.
    assert (scratch_bytes(2**18) <= scratch_bytes(2**10) + 1024).all()


def run(folder, **options):
    with cpu_engine(folder, **CRAMPED, **options) as engine:
        result = engine.generate(None, greedy(1), [1, 2, 3], return_logprob=True)
        return result["meta_info"]["output_token_logprobs"], engine.get_server_info()["compilations"]


@pytest.mark.slow
def test_the_disk_cache_is_used_checked_and_keyed_on_the_config(tiny_copy, tmp_path, monkeypatch):
    monkeypatch.delenv("JAXSERVE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    want, count = run(tiny_copy)
    assert count == 4
    assert run(tiny_copy) == (want, 0)

    cut, flipped, *_ = sorted((tmp_path / "jaxserve").iterdir())
    cut.write_bytes(cut.read_bytes()[:100])
    flipped.write_bytes(flipped.read_bytes()[:-500] + b"x" + flipped.read_bytes()[-499:])
    assert [run(tiny_copy), run(tiny_copy)] == [(want, 2), (want, 0)]

    for change in ({"rms_norm_eps": 0.5}, {"hidden_act": "gelu"}, {"rope_parameters": {"rope_theta": 5.0}}):
        edit_json(tiny_copy / "config.json", **change)
        assert want != (want := run(tiny_copy)[0])


@pytest.mark.parametrize(
    ("setting", "value"),
    [("jax_disable_most_optimizations", True), ("jax_optimization_level", "O0"), ("jax_memory_fitting_level", "O3")],
)
@pytest.mark.optimized
def test_a_program_compiled_with_another_effort_is_not_reused(setting, value, tmp_path, monkeypatch):
    def compilations():
        cache = compile_cache.CompileCache(jax.devices()[:1])
        cache.program("double", "double", lambda: jax.jit(lambda x: 2 * x).lower(1.0), {})
        return cache.compilations

    monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(tmp_path))
    with jax_setting(setting, value):
        assert [compilations(), compilations()] == [1, 0]
    assert compilations() == 1


def test_the_disk_cache_is_bounded(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 60_000)
    run(tiny[0])
    assert 0 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 60_000


def test_an_unwritable_cache_only_warns(tiny, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with caplog.at_level(logging.WARNING, "jaxserve"):
        assert run(tiny[0])[1] == 4
    assert caplog.text.count("JAXSERVE_CACHE_DIR") == 1
