"""Finding the device, and how much of its memory this process may use."""

import ctypes
import os
import re
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from jaxserve.errors import InvalidArgumentError

_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


class Memory(NamedTuple):
    total: int
    free: int
    """What JAX can still allocate."""


def find_device(name: str | None, gpu_share: float | None = None) -> jax.Device:
    """The device called `cpu`, `cuda`, `gpu` or `tpu`, with an optional `:index`; JAX's first one for None.

    JAX fixes its share of a GPU when it starts, at 75% unless told otherwise. If it has not started, and the user has
    not set a share, it is asked for `gpu_share`.
    """
    match = re.fullmatch(r"(cpu|cuda|gpu|tpu)(?::(\d+))?", name or "cpu") if isinstance(name, str | None) else None
    if match is None:
        raise InvalidArgumentError(f"device is {name!r}, but must be cpu, cuda, gpu or tpu, with an optional :index.")
    ask = gpu_share is not None and not any(variable in os.environ for variable in _FRACTION_VARIABLES)
    if ask:
        os.environ[_FRACTION_VARIABLES[0]] = str(gpu_share)
    try:
        devices = jax.local_devices(backend=match[1] if name else None)
    except RuntimeError as error:
        raise InvalidArgumentError(
            f"device={name!r} is not available ({error}). A GPU needs jaxserve's `cuda` extra and an NVIDIA driver."
        ) from None
    finally:
        if ask:
            del os.environ[_FRACTION_VARIABLES[0]]
    if (index := int(match[2] or 0)) >= len(devices):
        raise InvalidArgumentError(f"device is {name!r}, but the highest index here is {len(devices) - 1}.")
    return devices[index]


def memory_of(device: jax.Device) -> Memory:
    if device.platform == "cpu":
        return _host_memory()
    jax.device_put(0, device).block_until_ready()  # The allocator takes its region at the first allocation.
    if not (stats := device.memory_stats()) or not stats.get("bytes_limit"):
        raise InvalidArgumentError(
            f"JAX's allocator reports no memory limit for {device}. Unset XLA_PYTHON_CLIENT_ALLOCATOR."
        )
    limit = stats["bytes_limit"]
    if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "true").lower() not in ("false", "0"):
        # Beside other processes, the region that JAX got can be smaller than the limit that it asked for.
        limit = min(limit, stats.get("pool_bytes") or limit)
    return Memory(_cuda_total(device) or limit, limit - stats["bytes_in_use"])


def _host_memory() -> Memory:
    memory = psutil.virtual_memory()
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # No container, or one whose limit is "max".
        return Memory(memory.total, memory.available)
    return Memory(min(memory.total, limit), min(memory.available, limit - psutil.Process().memory_info().rss))


def _cuda_total(device: jax.Device) -> int:
    """The card's size, which JAX does not report; 0 on any other kind of device."""
    total = ctypes.c_size_t()
    try:
        ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(total), device.local_hardware_id)
    except OSError:
        return 0
    return total.value


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB" if size < 1e12 else f"{size / 1e9:,.0f} GB"
