import os
import shutil

# Before JAX starts: virtual devices for the sharding tests, and room on a GPU for PyTorch and several engines.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "PYTEST_XDIST_WORKER" in os.environ:  # Idle threads of NumPy and PyTorch would spin on the other worker's core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax

from benchmarks.compat import allow_older_triton

allow_older_triton()
pytest_plugins = ["tests.compiling", "tests.fixtures", "tests.kernels.harness", "tests.sidecar.harness"]


def pytest_collection_modifyitems(config, items):
    """Tests that need a GPU or grpcurl are left out where there is none, and are listed as deselected.

    CI always runs those of grpcurl.
    """
    present = {"gpu": jax.default_backend() == "gpu", "grpcurl": os.environ.get("CI") or shutil.which("grpcurl")}
    for marker in (marker for marker, found in present.items() if not found):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
        items[:] = [item for item in items if not item.get_closest_marker(marker)]


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=1, help="Random combinations of features to test.")


def pytest_generate_tests(metafunc):
    if "draw" in metafunc.fixturenames:
        metafunc.parametrize("draw", range(metafunc.config.getoption("draws")))
