"""Chooses, for each op that a model needs, its tuned kernel or its XLA reference."""

import functools
import importlib
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxserve.errors import InvalidArgumentError
from jaxserve.kernels import attention, bidirectional, experts, latent_attention, matmul, quantized, routing, store
from jaxserve.kernels.tuning import Tuning

logger = logging.getLogger(__name__)

_REFERENCES: dict[str, Callable[..., Any]] = {
    "store_heads": store.store_heads,
    "store_latents": store.store_latents,
    "paged_attention": attention.paged_attention,
    "absorbed_attention": latent_attention.absorbed_attention,
    "expanded_attention": latent_attention.expanded_attention,
    "full_attention": bidirectional.full_attention,
    "packed_attention": bidirectional.packed_attention,
    "route": routing.route,
    "experts": experts.experts,
    "gated_dense": matmul.gated_dense,
    "quantized_dense": quantized.quantized_dense,
}
_TUNED = "jaxserve.kernels.tuned"  # Imported on demand: it needs the `cuda` extra.


class Need(NamedTuple):
    """An op that a layer calls, with the sizes by which a kernel may decline it."""

    op: str
    shape: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, op: str, **shape: int) -> "Need":
        return cls(op, tuple(shape.items()))


@dataclass(frozen=True)
class Ops:
    """The chosen version of every op. The default is all references."""

    tuned: tuple[str, ...] = ()
    tuning: Tuning = field(default_factory=Tuning)

    def __getitem__(self, op: str) -> Callable[..., Any]:
        if op not in self.tuned:
            return _REFERENCES[op]
        return functools.partial(getattr(importlib.import_module(_TUNED), op), tuning=self.tuning)

    def report(self, needs: Iterable[Need]) -> dict[str, str]:
        """A version that ends in `+mosaic` is an op that takes a Mosaic kernel at the sizes where that is faster."""
        mosaic = {name.split(".")[0] for name, table in self.tuning.tables.items() if any("kernel" in e for e in table)}

        def version(need: Need) -> str:
            if need.op not in self.tuned:
                return "xla"
            if need.op == "full_attention" and bidirectional.cudnn_accepts(**dict(need.shape)):
                return "cudnn"
            return ("xla" if need.op == "gated_dense" else "triton") + "+mosaic" * (need.op in mosaic)

        return {need.op: version(need) for need in sorted(needs)}

    def compiler_options(self, tokens: int, trunk: bool = False) -> dict[str, Any]:
        """XLA's options for a program that multiplies this many rows."""
        if not self.tuning.tables:
            return {}
        # XLA would join the products of one input, and copy their weights and results in every step to do so.
        apart = {"xla_gpu_dot_merger_threshold_mb": 0}
        own = self.tuning.tile("xla.trunk", tokens=tokens) if trunk else {}
        return apart | self.tuning.tile("xla", tokens=tokens) | own


def choose_ops(needs: Iterable[Need], device: jax.Device, backend: str = "auto") -> Ops:
    """`auto` takes each tuned kernel that accepts the device and shape; `tuned` insists on all; `xla` takes none."""
    needs = sorted(needs)
    tuning = Tuning.for_device(device)
    if backend == "xla":
        return Ops(tuning=tuning)
    declined = {need.op: reason for need in needs if (reason := device_declines(device) or _kernel_declines(need))}
    for op, reason in declined.items():
        if backend == "tuned":
            raise InvalidArgumentError(
                f"kernel_backend='tuned' cannot run {op}: {reason}. Use kernel_backend='auto' to allow the XLA version."
            )
        if device.platform == "gpu":
            logger.warning("%s runs on its much slower XLA version: %s.", op, reason)
    return Ops(tuple(sorted({need.op for need in needs} - declined.keys())), tuning)


def device_declines(device: jax.Device) -> str | None:
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return f"the tuned kernels need an NVIDIA GPU, and the device is {device.device_kind}"
    if float(device.compute_capability) < 8:
        return (
            f"the tuned kernels need compute capability 8.0, and {device.device_kind} has {device.compute_capability}"
        )
    return None


def _kernel_declines(need: Need) -> str | None:
    try:
        module = importlib.import_module(_TUNED)
    except ImportError as error:
        return f"{error}; install jaxserve with its `cuda` extra"
    return module.declines(need.op, **dict(need.shape))
