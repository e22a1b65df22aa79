"""The ops that layers call, and the choice between each one's tuned kernels and its XLA reference."""

import functools
import importlib
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxserve.errors import InvalidArgumentError
from jaxserve.kernels import delta, experts, fixed_order, low_rank, matmul, quantized, routing, store
from jaxserve.kernels.attention import bidirectional, causal, latent, sparse
from jaxserve.kernels.tuning import Tuning

logger = logging.getLogger(__name__)

_TUNED = "jaxserve.kernels.tuned"  # Imported on demand: it needs the `cuda` extra.


@dataclass(frozen=True)
class Op:
    """One operation that layers call by name, with both of its versions.

    `declines` and `library` take the sizes of a `Need`, by keyword.
    """

    name: str
    reference: Callable[..., Any]
    """In plain XLA. It serves CPUs, TPUs and gradients, and the kernels are tested against it."""
    declines: Callable[..., str | None] = lambda **sizes: None
    """Why no kernel can run these sizes, if none can."""
    library: Callable[..., str] = lambda **sizes: "triton"
    """What runs the tuned version at these sizes, wherever the tuning tables name no Mosaic kernel."""

    @property
    def tuned(self) -> Callable[..., Any]:
        """The function of the same name in `tuned.py`. It takes the reference's arguments, and `tuning`."""
        return getattr(importlib.import_module(_TUNED), self.name)


def _declines_wide_heads(head_dim: int, **_: int) -> str | None:
    return f"head size {head_dim} is above 256" if head_dim > 256 else None


def _declines_wide_pages(head_dim: int, value_bytes: int) -> str | None:
    """A tile of queries, keys and values must fit the shared memory of every GPU."""
    most = 1024 // value_bytes
    return f"head size {head_dim} is above {most}" if head_dim > most else None


def _declines_odd_latents(**sizes: int) -> str | None:
    for name, size in sizes.items():
        most = {"rank": 512, "rope_dim": 128}.get(name, 256)
        if name == "plain_dim":
            if size > most or size % 16 or size.bit_count() > 2:
                return f"{name} is {size}, and not the sum of one or two powers of two from 16, up to {most}"
        elif not 16 <= size <= most or size & (size - 1):
            return f"{name} is {size}, and not a power of two from 16 to {most}"
    if (entry := sizes.get("rank", 0) + sizes.get("rope_dim", 0)) > 576:
        return f"a token's {entry} values are more than the 576 for which a tile fits the shared memory"
    return None


def _declines_odd_indexers(heads: int, dim: int) -> str | None:
    if heads > 64 or dim not in (16, 32, 64, 128):
        return f"its {heads} heads of {dim} are not up to 64 heads whose size is a power of two from 16 to 128"
    return None


def _declines_wide_states(key_dim: int) -> str | None:
    """A program holds all keys of a state in its registers."""
    return f"the key size {key_dim} is above 128" if key_dim > 128 else None


def _declines_quantized(group: int = 0, nibbles: int = 0, untuned: bool = False) -> str | None:
    """Sizes are 0 for floats. `group` is also 0 where a scale covers a whole row, and `nibbles` for 8-bit weights."""
    if untuned:
        return "the format of its weights names no Triton function that unpacks them"
    if nibbles % 8:
        return f"its rows of {nibbles} 4-bit weights are not whole 32-bit words"
    if group % 16:
        return f"its quantized weights have a scale for every {group} inputs, which is no multiple of 16"
    return None


def _cudnn_or_triton(**sizes: int) -> str:
    return "cudnn" if bidirectional.cudnn_accepts(**sizes) else "triton"


OPS = {
    op.name: op
    for op in (
        # Rope and the write to the cache, in one launch. The norms before them too.
        Op("store_heads", store.store_heads),
        Op("store_latents", store.store_latents, _declines_odd_latents),
        # Grouped-query attention over pages.
        Op("paged_attention", causal.paged_attention, _declines_wide_pages),
        # MLA: the products to and from a latent, and attention on the cached ones and on a step's own keys and values.
        Op("by_head", latent.by_head),
        Op("absorbed_attention", latent.absorbed_attention, _declines_odd_latents),
        Op("expanded_attention", latent.expanded_attention, _declines_odd_latents),
        # Sparse MLA: the indexer's choice of tokens, and attention over those.
        Op("select_tokens", sparse.select_tokens, _declines_odd_indexers),
        Op("sparse_attention", sparse.sparse_attention, _declines_odd_latents),
        # A gated delta net's convolution and recurrence, on a pool of states.
        Op("delta_net", delta.delta_net, _declines_wide_states),
        # Bidirectional attention over texts that lie end to end, and over images of one size.
        Op("packed_attention", bidirectional.packed_attention, _declines_wide_heads),
        Op("full_attention", bidirectional.full_attention, _declines_wide_heads, library=_cudnn_or_triton),
        # A block's result joins the residual stream, which is normalised for the next block.
        Op("add_norm", store.add_norm, library=lambda: "xla"),
        # A projection, with an MLP's activation if it has one.
        Op("dense", matmul.dense_op, library=lambda: "xla"),
        Op("quantized_dense", quantized.quantized_dense, _declines_quantized),
        # What each token's adapter adds to a projection that one device holds.
        Op("add_low_rank", low_rank.add_low_rank),
        # A mixture's scores, group limits and top k; and its grouped products, with the activation between them.
        Op("route", routing.route),
        Op("experts", experts.experts, _declines_quantized),
        # Over whole sequences, with gradients.
        Op("sequence_attention", causal.sequence_attention),
        Op("sequence_experts", experts.experts),
        # In deterministic mode, every other product and sum. No layer calls them: `Ops.pinned` puts them in.
        Op("fixed_product", fixed_order.fixed_product),
        Op("fixed_sum", fixed_order.fixed_sum),
    )
}


class Need(NamedTuple):
    """An op that a layer calls, with the sizes by which a kernel may decline it."""

    op: str
    shape: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, op: str, **shape: int) -> "Need":
        return cls(op, tuple(shape.items()))


FOR_GRADIENTS = ("sequence_attention", "sequence_experts")
_FIXED = (Need.of("fixed_product"), Need.of("fixed_sum"))


@dataclass(frozen=True)
class Ops:
    """The chosen version of every op. The default is all references."""

    tuned: tuple[str, ...] = ()
    tuning: Tuning = field(default_factory=Tuning)
    deterministic: bool = False
    """A token's bits may not depend on its step. The tables then give each kernel one order, a layer that has several
    ways to compute takes only one, and every program is `pinned`."""
    ragged: bool = False
    """Between groups, a token goes only to the devices that hold its experts."""

    def __getitem__(self, op: str) -> Callable[..., Any]:
        if op not in self.tuned:
            return OPS[op].reference
        return functools.partial(OPS[op].tuned, tuning=self.tuning)

    def pinned[F: Callable[..., Any]](self, function: F) -> F:
        """In deterministic mode, `function` with a fixed order for all that it does outside of kernels."""
        if not self.deterministic:
            return function
        return fixed_order.in_fixed_order(function, self["fixed_product"], self["fixed_sum"], on_cpu=not self.tuned)

    def report(self, needs: Iterable[Need]) -> dict[str, str]:
        """A version that ends in `+mosaic` is an op that takes a Mosaic kernel at the sizes where that is faster."""

        def version(need: Need) -> str:
            if need.op not in self.tuned:
                return "xla"
            return OPS[need.op].library(**dict(need.shape)) + ("+mosaic" if self.tuning.has_mosaic(need.op) else "")

        return {need.op: version(need) for need in sorted({*needs, *_FIXED * self.deterministic})}

    def compiler_options(self, tokens: int, trunk: bool = False) -> dict[str, Any]:
        """XLA's options for a program that multiplies this many rows.

        Most products of many rows stay with XLA and cuBLAS. The `xla` table turns XLA's autotuning off for
        65 to 224 rows, where on an H100 it did no better than cuBLAS's own first choice, and mostly worse. It is also
        off above 256.
        """
        if not self.tuning.tables:
            return {}
        # XLA would join the products of one input, and copy their weights and results in every step to do so.
        apart = {"xla_gpu_dot_merger_threshold_mb": 0}
        own = self.tuning.tile("xla.trunk", tokens=tokens) if trunk else {}
        return apart | self.tuning.tile("xla", tokens=tokens) | own


def choose_ops(needs: Iterable[Need], device: jax.Device, backend: str = "auto", *, deterministic: bool = False) -> Ops:
    """`auto` takes each tuned kernel that accepts the device and shape; `tuned` insists on all; `xla` takes none."""
    needs, tuning = sorted(needs), Tuning.for_device(device)
    if deterministic:
        needs, tuning = [*needs, *_FIXED], tuning.with_fixed_orders()
    if backend == "xla":
        declined = dict.fromkeys((need.op for need in needs), "kernel_backend is 'xla'")
    else:
        declined = {need.op: why for need in needs if (why := device_declines(device) or _kernel_declines(need))}
    for op, reason in declined.items():
        if deterministic and device.platform != "cpu":  # There XLA times its products, and picks anew for each program.
            raise InvalidArgumentError(f"Off a CPU, deterministic inference needs the tuned {op}, but {reason}.")
        if backend == "tuned":
            raise InvalidArgumentError(
                f"kernel_backend='tuned' cannot run {op}: {reason}. Use kernel_backend='auto' to allow the XLA version."
            )
        if backend == "auto" and device.platform == "gpu":
            logger.warning("%s runs on its much slower XLA version: %s.", op, reason)
    return Ops(tuple(sorted({need.op for need in needs} - declined.keys())), tuning, deterministic)


def import_kernels(device: jax.Device) -> None:
    """`choose_ops` would, but it takes most of a second, which a caller may have to spare earlier."""
    if not device_declines(device):
        _kernel_declines(Need.of("dense"))


def ops_for_gradients(weight: jax.Array) -> Ops:
    """For a model with this weight, traced or not. XLA cannot split a kernel, so they need it on one device."""
    mesh = jax.typeof(weight).sharding.mesh
    if mesh.size != 1 or mesh.abstract_device is None:
        return Ops()
    device = jax.local_devices(backend=mesh.abstract_device.platform)[0]
    if device_declines(device) or _kernel_declines(Need.of(FOR_GRADIENTS[0])):
        return Ops()
    return Ops(FOR_GRADIENTS, Tuning.for_device(device))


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
        importlib.import_module(_TUNED)
    except ImportError as error:
        return f"{error}; install jaxserve with its `cuda` extra"
    return OPS[need.op].declines(**dict(need.shape))
