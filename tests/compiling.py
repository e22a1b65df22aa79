"""How the tests compile. XLA takes most of their time, so they ask for fewer and cheaper programs than users get."""

import contextlib
import os
from unittest import mock

import jax
import pytest

from jaxserve.engine import limits
from jaxserve.engine.scheduling.depths import DepthChooser
from jaxserve.engine.scheduling.pacing import Pacer
from jaxserve.engine.speculation.ngram import NGramDrafter
from jaxserve.engine.step import catalogue
from jaxserve.engine.step.catalogue import CompiledPrograms
from jaxserve.engine.step.runner import Runner


@contextlib.contextmanager
def jax_setting(name, value):
    """On every thread, and in the processes that start meanwhile."""
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(name.upper(), str(value))
            yield
    finally:
        jax.config.update(name, before)


def two_buckets():
    """Engines in this process pad a step to 8 tokens or rows, or else to their largest bucket."""
    return mock.patch.object(limits, "_up_to", lambda largest, _: sorted({min(8, largest), largest}))


@contextlib.contextmanager
def deepest_drafts():
    """An engine would choose by its timings, which differ from run to run, and NGRAM would find few matches."""
    with (
        mock.patch.object(DepthChooser, "choose", lambda _, __, depths, share: max(depths, default=0) * bool(share)),
        mock.patch.object(NGramDrafter, "copies", False),
    ):
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """On a CPU, XLA's optimizations are off and an engine has two buckets, unless a test's marks ask for more.

    SmolLM2 would run too slowly without the optimizations. `twin` and `caller` share their programs with a server
    process, which has every bucket. On a GPU a step waits for its own bucket, so that a test knows which kernels ran.
    """
    on_cpu, fixtures = jax.default_backend() == "cpu", item.fixturenames
    optimized = not on_cpu or "smol" in fixtures or item.get_closest_marker("optimized")
    every_bucket = not on_cpu or {"twin", "caller"} & set(fixtures) or item.get_closest_marker("every_bucket")
    with (
        jax_setting("jax_disable_most_optimizations", not optimized),
        contextlib.nullcontext() if every_bucket else two_buckets(),
        contextlib.nullcontext() if item.get_closest_marker("chooses_depth") else deepest_drafts(),
        mock.patch.object(catalogue, "compiles_in_background", lambda _: False),
    ):
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _own_compile_cache(pytestconfig, tmp_path_factory):
    """Shared by the workers, and kept for the next run unless that has `--cache-clear`."""
    if cache := getattr(pytestconfig, "cache", None):
        folder = cache.mkdir("programs")
    else:
        base = tmp_path_factory.getbasetemp()
        folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "programs"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXSERVE_CACHE_DIR", str(folder))
        yield


@contextlib.contextmanager
def always_looping(steps):
    """Decode steps are looped wherever they can be, and wait for the loop's program. Yields each dispatch's steps."""
    taken, dispatch = [], Runner.dispatch
    with (
        mock.patch.object(Pacer, "steps", lambda *_: steps),
        mock.patch.object(CompiledPrograms, "has_loop", lambda *_, **__: True),
        mock.patch.object(Runner, "dispatch", lambda *given: taken.append(given[1]["steps"]) or dispatch(*given)),
    ):
        yield taken
