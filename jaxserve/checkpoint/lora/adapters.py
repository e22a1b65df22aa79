"""A LoRA adapter as a pytree, and how its matrices lie against a model's fused projections."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental.multihost_utils import process_allgather

from jaxserve.checkpoint.mapping.fused import fused_blocks, fused_prefix
from jaxserve.checkpoint.mapping.names import pieces_of
from jaxserve.checkpoint.mapping.stacked import unstacked
from jaxserve.errors import CheckpointError
from jaxserve.kernels.matmul import einsum32
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.edits import LowRank
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.model import Origin
from jaxserve.models.layers.moe import StackedLinear


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Adapter:
    """Adds `scale * B @ A` to each of some matrices. Its leaves are its arrays, so optax can train it."""

    modules: dict[str, dict[str, Any]]
    """By the name that transformers gives the module. Each has some of these:

    - `A` `[rank, inputs]` and `B` `[outputs, rank]`, with a first axis of experts for a stack of them.
    - `magnitude` `[outputs]`, with DoRA: the length of each row of the result.
    - `weight` and `bias`, for one of PEFT's `modules_to_save`; `base`, for a table that PEFT saved as the model had it.
    """
    scales: tuple[tuple[str, float], ...] = field(metadata={"static": True})
    base: Origin = field(default=Origin(), metadata={"static": True})
    """Its source is the name of the model that it is for, if that is known."""

    @property
    def rank(self) -> int:
        return max((module["A"].shape[-2] for module in self.modules.values() if "A" in module), default=0)

    def __repr__(self) -> str:
        kinds = sorted({name.rpartition(".")[2] for name in self.modules})
        return f"<Adapter on {len(self.modules)} modules: {', '.join(kinds)}>"


class Site(NamedTuple):
    """A checkpoint's matrix, as part or all of a `Linear`."""

    layer: int
    linear: Linear
    rows: np.ndarray
    """For each of the `Linear`'s outputs, or of one expert's, the matrix's row, or -1."""

    @property
    def shape(self) -> tuple[int, ...]:
        experts = [self.linear.output_shape[0] - self.linear.shared] if isinstance(self.linear, StackedLinear) else []
        return *experts, int(self.rows.max()) + 1, math.prod(self.linear.input_shape)

    @property
    def is_projection(self) -> bool:
        """What PEFT calls a linear layer: neither a router nor a stack of experts."""
        return not isinstance(self.linear, StackedLinear) and not self.linear.role.endswith("router")


def sites_of(model: Decoder) -> dict[str, Site]:
    """What a slot can change, by the checkpoint's names. A stack goes by the name of its first matrix."""
    return {
        name: Site(int(str(path[1])), linear, rows)
        for path, linear in nnx.iter_graph(model)
        if isinstance(linear, Linear) and linear.role
        for name, rows in (_stack if isinstance(linear, StackedLinear) else _matrices)(model, path, linear)
    }


def _stack(model: Decoder, path: Any, linear: Any) -> Iterator[tuple[str, np.ndarray]]:
    shape, first = linear.output_shape[1:], next(pieces_of(model, (*path, "bias"), linear.output_shape))
    rows = np.arange(math.prod(shape))
    yield (
        f"{first.name.removesuffix('.bias')} and the rest",
        (rows.reshape(shape[::-1]).T if model.interleaves_experts else rows.reshape(shape)),
    )


def _matrices(model: Decoder, path: Any, linear: Linear) -> Iterator[tuple[str, np.ndarray]]:
    parts: dict[str, np.ndarray] = {}
    for piece in pieces_of(model, (*path, "bias"), linear.output_shape):  # A bias has an entry for each row.
        rows = parts.setdefault(piece.name.removesuffix(".bias"), np.full(linear.output_shape, -1))
        rows[piece.place] = np.arange(piece.shape[0]).reshape(rows[piece.place].shape)
    if (fused := fused_prefix(model, path)) is None:
        yield from parts.items()
        return
    sizes = [(rows.max() + 1) // fused_blocks(model, path, linear) for rows in parts.values()]
    whole = np.zeros(linear.output_shape, int)
    for index, (rows, size) in enumerate(zip(parts.values(), sizes, strict=True)):
        whole = np.where(rows < 0, whole, rows // size * sum(sizes) + sum(sizes[:index]) + rows % size)
    yield fused, whole


def locate(model: Decoder, adapter: Adapter, sites: Mapping[str, Site]) -> dict[str, Site]:
    """The site of each of the adapter's modules. One that has none, or another shape, is refused."""
    found = {}
    for name, module in adapter.modules.items():
        first = next(unstacked(model, model.respelled(name), (1, 2, 2)), None)
        own = (first.name if first else model.respelled(f"{name}.weight")).removesuffix(".weight")
        if module.keys() - {"A", "B", "magnitude"}:
            raise CheckpointError(
                f"The adapter replaces {name} whole. Only embeddings, the head, a layer's norms and the parts of a "
                "vision tower can be in modules_to_save. Merge it into its model with PEFT."
            )
        if (site := sites.get(f"{own} and the rest" if first else own)) is None:
            raise CheckpointError(f"The adapter changes {name}, {_why_not(name)}")
        if first and any(each.order is not None for each in _stacks(model.layers[site.layer])):
            raise CheckpointError(f"The adapter changes {name}, whose rows the checkpoint has reordered (desc_act).")
        check_factors(name, module, site.shape)
        found[name] = site
    return found


def _stacks(layer: nnx.Module) -> Iterator[StackedLinear]:
    return (node for _, node in nnx.iter_graph(layer) if isinstance(node, StackedLinear))


def check_factors(name: str, module: Mapping[str, Any], shape: tuple[int, ...]) -> None:
    a, b = module["A"].shape, module["B"].shape
    fits = len(shape) > 1 and (a, b) == ((*shape[:-2], *b[-1:], shape[-1]), (*shape[:-1], *b[-1:]))
    if not fits or ("magnitude" in module and module["magnitude"].shape != shape[:1]):
        raise CheckpointError(
            f"The adapter's A and B for {name} have shapes {list(a)} and {list(b)}, but the model's matrix is "
            f"{list(shape)}. Use an adapter that was trained for this model."
        )


def row_gains(matrix: Any, magnitude: Any) -> Any:
    """What gives each row its DoRA magnitude. As in PEFT, no gradient passes through a row's length."""
    return magnitude / jax.lax.stop_gradient(jnp.linalg.norm(matrix, axis=-1))


def _why_not(name: str) -> str:
    if re.search(r"\.shared_(experts?|mlp)\.", name):
        return "which is stored among the routed experts, if it is there. Pass disable_shared_experts_fusion=True."
    return "which this model does not have or cannot adapt."


def arrange(
    model: Decoder, adapter: Adapter, sites: Mapping[str, Site], xp: Any = jnp, dtype: Any = None
) -> list[dict[str, LowRank]]:
    """For each layer, the adapter as the only slot of each `Linear` that it changes. `xp` is NumPy or JAX's."""
    layers: list[dict[str, LowRank]] = [{} for _ in model.layers]
    scales, dtype = dict(adapter.scales), dtype or model.dtype
    for name, (layer, linear, rows) in sorted(locate(model, adapter, sites).items()):
        module, stacked, stretch = adapter.modules[name], isinstance(linear, StackedLinear), None
        a, b = (xp.asarray(module[key], np.float32) for key in "AB")
        if xp is jnp:  # Else XLA would work through the indices of every module while it compiles.
            rows = jax.lax.optimization_barrier(jnp.asarray(rows, jnp.int32))
        b = xp.where(rows[..., None] < 0, 0, xp.take(b * scales[name], xp.maximum(rows, 0), -2))
        if "magnitude" in module:
            matrix = linear.in_floats() + einsum32("...r,ri->...i", b, a)
            gains: Any = jnp.where(rows < 0, 1, row_gains(matrix, jnp.asarray(module["magnitude"])[rows]))
            if xp is np:
                gains = np.asarray(gains) if gains.is_fully_addressable else process_allgather(gains, tiled=True)
            b, stretch = b * gains[..., None], gains[None] - 1
        if isinstance(linear, StackedLinear):  # Shared experts that lie among the routed ones stay as they are.
            a, b = (xp.pad(each, [(0, linear.shared), *[(0, 0)] * (each.ndim - 1)]) for each in (a[:, None], b))
        else:
            a = a.reshape(1, -1, *linear.input_shape)
        a, b = a.astype(dtype), b[..., None, :].astype(dtype)
        if (earlier := layers[layer].get(linear.role)) is not None:
            a, b = xp.concatenate((earlier.a, a), 1 + stacked), xp.concatenate((earlier.b, b), -1)
            stretch = (
                earlier.stretch if stretch is None else stretch + (0 if earlier.stretch is None else earlier.stretch)
            )
        layers[layer][linear.role] = LowRank(a, b, stretch, stacked)
    return layers
