import gc
import os
import shutil

# Before JAX starts: virtual devices for the sharding tests, and room on a GPU for PyTorch and several engines.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "PYTEST_XDIST_WORKER" in os.environ:  # Idle threads of NumPy and PyTorch would spin on the other worker's core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")  # No core is free for that.

import jax
import pytest

# Imports and tracing make millions of objects, and at its usual threshold the collector keeps walking over them.
gc.set_threshold(50_000)

pytest_plugins = ["tests.compiling", "tests.fixtures"]
pytest_plugins += [f"tests.{room}.harness" for room in ("kernels", "sidecar", "serve")]
_MARKS_OF_THE_REST = {"quick_for": ["slow"], "ci_for": ["slow", "exhaustive"]}


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(obj):
    """Under `quick_for(name=values)`, the cases with any other value of that parameter are `slow`. Under `ci_for`
    they are `exhaustive` too.
    """
    items = yield
    for mark in getattr(obj, "pytestmark", ()) if isinstance(items, list) else ():
        for name, values in mark.kwargs.items() if mark.name in _MARKS_OF_THE_REST else ():
            cases = [item.callspec.params[name] for item in items]
            assert all(value in cases for value in values), f"{obj.__name__} lacks a case that {mark.name} names."
            for item, case in zip(items, cases, strict=True):
                for marker in _MARKS_OF_THE_REST[mark.name] if case not in values else ():
                    item.add_marker(marker)
    return items


def pytest_collection_finish():
    gc.freeze()  # What has been imported stays, so no collection needs to look at it.


def pytest_runtest_logfinish():
    """JAX's caches grow to gigabytes, and a collection that walked them would take seconds."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton's bindings report leaks at exit.


def pytest_collection_modifyitems(config, items):
    """Tests that need a GPU or grpcurl are left out where there is none, and are listed as deselected.

    CI always runs those of grpcurl. Those marked `large` or `exhaustive` wait for the option of that name.
    """
    present = {"gpu": jax.default_backend() == "gpu", "grpcurl": os.environ.get("CI") or shutil.which("grpcurl")}
    present |= {name: config.getoption(name) for name in ("large", "exhaustive")}
    for marker in (marker for marker, found in present.items() if not found):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
        items[:] = [item for item in items if not item.get_closest_marker(marker)]
    # Each worker takes a run of neighbours. With these together, only one loads and compiles SmolLM2.
    items.sort(key=lambda item: "smol" not in item.fixturenames)


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=1, help="Random combinations of features to test.")
    parser.addoption("--large", action="store_true", help="Also run the tests that download gigabytes.")
    parser.addoption("--exhaustive", action="store_true", help="Also run the slow cases that CI has no time for.")


def pytest_generate_tests(metafunc):
    if "draw" in metafunc.fixturenames:
        metafunc.parametrize("draw", range(metafunc.config.getoption("draws")))
