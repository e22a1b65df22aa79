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

from jaxserve.checkpoint.mapping.fused import fused_blocks, fused_prefix
from jaxserve.checkpoint.mapping.names import pieces_of
from jaxserve.errors import CheckpointError
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.edits import LowRank
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.model import Origin
from jaxserve.models.layers.moe import StackedLinear


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Adapter:
    """Adds `scale * B @ A` to each of some matrices. Its leaves are the `A`s and `B`s, so optax can train it."""

    modules: dict[str, dict[str, Any]]
    """`A` `[rank, inputs]` and `B` `[outputs, rank]`, by the name that transformers gives the module."""
    scales: tuple[tuple[str, float], ...] = field(metadata={"static": True})
    base: Origin = field(default=Origin(), metadata={"static": True})
    """Its source is the name of the model that it is for, if that is known."""

    @property
    def rank(self) -> int:
        return max(module["A"].shape[0] for module in self.modules.values())

    def __repr__(self) -> str:
        kinds = sorted({name.rpartition(".")[2] for name in self.modules})
        return f"<Adapter on {len(self.modules)} modules: {', '.join(kinds)}>"


class Site(NamedTuple):
    """A checkpoint's matrix, as part or all of a `Linear`."""

    layer: int
    linear: Linear
    rows: np.ndarray
    """For each of the `Linear`'s outputs, the matrix's row, or -1."""

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.rows.max()) + 1, math.prod(self.linear.input_shape)


def sites_of(model: Decoder) -> dict[str, Site]:
    """What an adapter can change, by the checkpoint's names: attention, dense MLPs and unfused shared experts."""
    return {
        name: Site(int(str(path[1])), linear, rows)
        for path, linear in nnx.iter_graph(model)
        if isinstance(linear, Linear) and linear.role and not isinstance(linear, StackedLinear)
        for name, rows in _matrices(model, path, linear)
    }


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
        if (site := sites.get(model.respelled(f"{name}.weight").removesuffix(".weight"))) is None:
            raise CheckpointError(f"The adapter changes {name}, {_why_not(name)}")
        a, b = module["A"].shape, module["B"].shape
        if len(a) != 2 or (a, b) != ((a[0], site.shape[1]), (site.shape[0], a[0])):
            raise CheckpointError(
                f"The adapter's A and B for {name} have shapes {list(a)} and {list(b)}, but the model's matrix is "
                f"{list(site.shape)}. Use an adapter that was trained for this model."
            )
        found[name] = site
    return found


def _why_not(name: str) -> str:
    if re.search(r"\.shared_(experts|mlp)\.", name):
        return "which is stored among the routed experts, if it is there. Pass disable_shared_experts_fusion=True."
    return (
        "which this model does not have or cannot adapt. Adapters may change the decoder's attention, its dense MLPs "
        "and its shared experts; not embeddings, heads, routers, routed experts or a vision tower."
    )


def arrange(model: Decoder, adapter: Adapter, sites: Mapping[str, Site], xp: Any = jnp) -> list[dict[str, LowRank]]:
    """For each layer, the adapter as the only slot of each `Linear` that it changes. `xp` is NumPy or JAX's."""
    layers: list[dict[str, LowRank]] = [{} for _ in model.layers]
    scales = dict(adapter.scales)
    for name, (layer, linear, rows) in sorted(locate(model, adapter, sites).items()):
        a, b = (xp.asarray(adapter.modules[name][key], np.float32) for key in "AB")
        a = a.reshape(1, -1, *linear.input_shape).astype(model.dtype)
        if xp is jnp:  # Else XLA would work through the indices of every module while it compiles.
            rows = jax.lax.optimization_barrier(jnp.asarray(rows, jnp.int32))
        b = xp.where(rows[..., None] < 0, 0, (b * scales[name])[rows])[..., None, :].astype(model.dtype)
        if (earlier := layers[layer].get(linear.role)) is not None:
            a, b = xp.concatenate((earlier.a, a), 1), xp.concatenate((earlier.b, b), -1)
        layers[layer][linear.role] = LowRank(a, b)
    return layers
