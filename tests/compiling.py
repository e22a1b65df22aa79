"""How the tests compile. XLA takes most of their time, and a tiny model runs fast enough without its optimizations."""

import contextlib
import os

import jax
import pytest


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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A GPU, the shared SmolLM2 engine and tests marked `optimized` get the programs that users get."""
    optimized = jax.default_backend() != "cpu" or "smol" in item.fixturenames or item.get_closest_marker("optimized")
    with jax_setting("jax_disable_most_optimizations", not optimized):
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _own_compile_cache(tmp_path_factory):
    """Empty at the start of a run, and shared by its workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "programs"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXSERVE_CACHE_DIR", str(folder))
        yield
