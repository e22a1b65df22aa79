"""Finding the device, and how much of its memory this process may use."""

import ctypes
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from jaxserve.errors import InvalidArgumentError

_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


class DeviceMemory(NamedTuple):
    """Of one device, in bytes."""

    total: int
    free: int
    """What JAX can still allocate."""

    @classmethod
    def least(cls, memories: Iterable[Sequence[int]]) -> "DeviceMemory":
        return cls(*map(min, zip(*memories, strict=True)))


def find_devices(
    name: str | None, count: int = 1, hosts: int = 1, gpu_share: float | None = None, replicas: int = 1
) -> list[jax.Device]:
    """`count` devices for each replica, equally many from each host. `name` is `cpu`, `cuda`, `gpu` or `tpu`, with an
    optional `:index` of a host's first one; None is JAX's default kind.

    JAX fixes its share of a GPU when it starts, at 75% unless told otherwise. If it has not started, and the user has
    not set a share, it is asked for `gpu_share`.
    """
    match = re.fullmatch(r"(cpu|cuda|gpu|tpu)(?::(\d+))?", name or "cpu") if isinstance(name, str | None) else None
    if match is None:
        raise InvalidArgumentError(f"device is {name!r}, but must be cpu, cuda, gpu or tpu, with an optional :index.")
    ask = gpu_share is not None and not any(variable in os.environ for variable in _FRACTION_VARIABLES)
    if ask:
        os.environ[_FRACTION_VARIABLES[0]] = str(gpu_share)
    backend = match[1] if name else None
    try:
        ranks = [None] if hosts == 1 else range(hosts)
        by_host = [jax.local_devices(rank, backend) for rank in ranks]
    except RuntimeError as error:
        raise InvalidArgumentError(
            f"device={name!r} is not available ({error}). A GPU needs jaxserve's `cuda` extra and an NVIDIA driver."
        ) from None
    finally:
        if ask:
            del os.environ[_FRACTION_VARIABLES[0]]
    first, each, fewest = int(match[2] or 0), count * replicas // hosts, min(by_host, key=len)
    if first >= len(fewest):
        raise InvalidArgumentError(f"device is {name!r}, but the highest index here is {len(fewest) - 1}.")
    if first + each > len(fewest):
        more = "set JAX_NUM_CPU_DEVICES" if fewest[0].platform == "cpu" else "add hosts with nnodes"
        asked = f"tp_size={count}" + f" with dp_size={replicas}" * (replicas > 1)
        raise InvalidArgumentError(
            f"{asked} needs {each} devices on a host, but there are {len(fewest) - first} "
            f"({fewest[0].device_kind}, from index {first}). Lower it, or {more}."
        )
    return [device for devices in by_host for device in devices[first : first + each]]


def memory_of(devices: Sequence[jax.Device]) -> DeviceMemory:
    """The least that any of this host's `devices` has. CPU devices share the host's memory."""
    if devices[0].platform == "cpu":
        return DeviceMemory(*(size // len(devices) for size in host_memory()))
    return DeviceMemory.least(map(_device_memory, devices))


def _device_memory(device: jax.Device) -> DeviceMemory:
    jax.device_put(0, device).block_until_ready()  # The allocator takes its region at the first allocation.
    if not (stats := device.memory_stats()) or not stats.get("bytes_limit"):
        raise InvalidArgumentError(
            f"JAX's allocator reports no memory limit for {device}. Unset XLA_PYTHON_CLIENT_ALLOCATOR."
        )
    limit = stats["bytes_limit"]
    if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "true").lower() not in ("false", "0"):
        # Beside other processes, the region that JAX got can be smaller than the limit that it asked for.
        limit = min(limit, stats.get("pool_bytes") or limit)
    return DeviceMemory(_cuda_total(device) or limit, limit - stats["bytes_in_use"])


def host_memory() -> DeviceMemory:
    memory = psutil.virtual_memory()
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # No container, or one whose limit is "max".
        return DeviceMemory(memory.total, memory.available)
    return DeviceMemory(min(memory.total, limit), min(memory.available, limit - psutil.Process().memory_info().rss))


def trim_heap() -> None:
    """glibc keeps what compilations and bursts of requests have freed, in a separate heap for each thread."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _cuda_total(device: jax.Device) -> int:
    """The card's size, which JAX does not report; 0 on any other kind of device."""
    total = ctypes.c_size_t()
    try:
        ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(total), device.local_hardware_id)
    except OSError:
        return 0
    return total.value
