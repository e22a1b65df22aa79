"""Compiled programs on disk, so that a second start neither traces nor compiles.

JAX's own cache is keyed by the lowered program, so with it every start would still trace the model and compile the
Triton kernels. Here the key is what the program is made from: the device code, the versions, the device and the
shapes. The cache is disposable: a missing, damaged or unwritable one only costs time.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import os
import pickle
import platform
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax.experimental import serialize_executable

import jaxserve

logger = logging.getLogger(__name__)

MAX_BYTES = 4 * 10**9
_SUFFIX = ".program"
_PACKAGES = ("jax", "jaxlib", "flax", "triton", "jax-triton", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu")
HOST_ONLY = (
    *("api", "checkpoint", "client", "images", "jobs", "openai", "serve", "service", "sidecar", "text"),
    *("train_draft", "training", "v1"),
    *("__main__.py", "batch.py", "cli.py", "convert.py", "disk.py", "generate.py", "lm_eval.py", "progress.py"),
    *("engine/requests", "engine/scheduling", "engine/calls.py", "engine/readout", "engine/engine.py"),
    *("engine/generator.py", "engine/intake.py", "engine/preparer.py", "engine/prompts.py", "engine/scoring.py"),
    *("engine/request_methods.py", "engine/serving", "engine/worker.py"),
    *("engine/encoder/worker.py", "engine/step/messages.py", "engine/step/transfers.py"),
)
"""Files and folders that no program is traced through, so that editing them keeps the programs.

All else counts as device code, new files included: a needless miss costs time, but a stale hit gives wrong results.
"""
_JAX_SETTINGS = (
    "jax_default_matmul_precision",
    "jax_disable_most_optimizations",
    "jax_enable_x64",
    "jax_memory_fitting_level",
    "jax_optimization_level",
    "jax_threefry_partitionable",
)
_this_thread = threading.local()
_patience, _one_tracer = threading.Lock(), threading.Lock()


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """One thread at a time: tracing holds the GIL anyway, and Triton's front end is not safe in threads.

    A step needs the GIL back several times, and by default would wait 5 ms for each.
    """
    with _one_tracer:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(min(usual, 2e-4))
        try:
            yield
        finally:
            sys.setswitchinterval(usual)


def _notice_jaxs_cache(event: str, **_: Any) -> None:
    """A user may have turned JAX's own disk cache on as well."""
    if event == "/jax/compilation_cache/cache_hits":
        _this_thread.hit_jaxs_cache = True


jax.monitoring.register_event_listener(_notice_jaxs_cache)


def cache_folder() -> Path | None:
    """`JAXSERVE_CACHE_DIR`, where an empty value turns the cache off; else `jaxserve` in the user's cache folder."""
    if (chosen := os.environ.get("JAXSERVE_CACHE_DIR")) is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxserve"


class CompileCache:
    def __init__(self, devices: Sequence[jax.Device], modules: object = None) -> None:
        """Nothing is kept if `modules` have another package's class, since its code is not in the key."""
        self.compilations = 0
        self._folder = cache_folder() if _are_ours(modules) else None
        self._devices = list(devices)
        self._warned = False
        device = devices[0]
        settings = [jax.config.values.get(name) for name in _JAX_SETTINGS]
        hardware = (
            device.device_kind,
            device.client.platform_version,
            [d.id for d in devices],
            device.client.process_index(),
        )
        self._environment = repr((_installation(), hardware, settings, os.environ.get("XLA_FLAGS")))

    def program(
        self,
        name: str,
        description: str,
        lower: Callable[[], jax.stages.Lowered],
        options: dict[str, Any],
        *,
        patient: bool = False,
    ) -> jax.stages.Compiled:
        """From the disk, or else compiled and stored. Several threads may compile at once.

        Of those that are `patient`, only one at a time stands in the way of a step that is waiting for its program.
        """
        if (program := self._load(description)) is not None:
            return program
        started = time.perf_counter()
        with _patience if patient else contextlib.nullcontext(), _tracing():
            lowered = lower()
            self.compilations += 1
        _this_thread.hit_jaxs_cache = False
        program = lowered.compile(options)
        logger.info("Compiled %s in %.1f s.", name, time.perf_counter() - started)
        # A CPU program that was itself loaded is saved without its kernels. It would load, and fail when it runs.
        if not (_this_thread.hit_jaxs_cache and self._devices[0].platform == "cpu"):
            self._store(description, program)
        return program

    def _load(self, description: str) -> jax.stages.Compiled | None:
        if (path := self._path(description)) is None or not os.path.isfile(path):
            return None
        try:
            stored = path.read_bytes()
            if hashlib.sha256(stored[32:]).digest() != stored[:32]:
                raise ValueError("its checksum is wrong")
            code, inputs, outputs = pickle.loads(stored[32:])
            program = serialize_executable.deserialize_and_load(
                code, inputs, outputs, backend=self._devices[0].client, execution_devices=self._devices
            )
        except Exception as error:
            logger.info("Compiling again, since %s cannot be loaded: %s", path, error)
            return None
        with contextlib.suppress(OSError):
            path.touch()
        return program

    def _store(self, description: str, program: jax.stages.Compiled) -> None:
        if (path := self._path(description)) is None:
            return
        try:
            payload = pickle.dumps(serialize_executable.serialize(program))
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # Loading a program runs it: keep others out.
            with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_SUFFIX, delete_on_close=False) as file:
                file.write(hashlib.sha256(payload).digest() + payload)
                file.close()
                os.replace(file.name, path)
        except Exception as error:
            if not self._warned:
                logger.warning(
                    "Compiled programs are not being saved (%s). Set JAXSERVE_CACHE_DIR to a writable folder.", error
                )
            self._warned = True
            return
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            _prune(path.parent)

    def _path(self, description: str) -> Path | None:
        key = hashlib.sha256((self._environment + description).encode()).hexdigest()
        return self._folder and self._folder / (key + _SUFFIX)


def _are_ours(modules: object) -> bool:
    kinds = {kind for _, node in nnx.iter_graph(modules) if isinstance(node, nnx.Module) for kind in type(node).__mro__}
    return all(kind.__module__.startswith(("jaxserve.", "flax.")) for kind in kinds if issubclass(kind, nnx.Module))


def _prune(folder: Path) -> None:
    """Deletes the least recently used programs beyond `MAX_BYTES`."""
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.name.endswith(_SUFFIX)]
    total = 0
    for stat, path in sorted(files, key=lambda file: -file[0].st_mtime):
        if (total := total + stat.st_size) > MAX_BYTES:
            os.unlink(path)


def device_code(package: Path) -> list[Path]:
    """The files that programs may be made from, in the folder of the `jaxserve` package."""
    files = (Path(root) / name for root, _, names in os.walk(package, followlinks=True) for name in names)
    left_out = {package / name for name in HOST_ONLY}
    return sorted(file for file in files if file.suffix == ".py" and left_out.isdisjoint((file, *file.parents)))


@functools.cache
def _installation() -> str:
    digest = hashlib.sha256(platform.python_version().encode())
    for file in device_code(Path(jaxserve.__file__).parent):
        digest.update(file.read_bytes())
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f"{package} {importlib.metadata.version(package)}".encode())
    # CPU programs use this processor's instructions, and a home folder can be shared between machines.
    digest.update(platform.machine().encode())
    with contextlib.suppress(OSError), open("/proc/cpuinfo", "rb") as info:
        digest.update(next((line for line in info if line.startswith((b"flags", b"Features"))), b""))
    return digest.hexdigest()
