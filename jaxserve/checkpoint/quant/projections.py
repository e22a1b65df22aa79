"""The projections that can stay packed, and how one is declared once its parts' formats are known.

Heads, embeddings, routers, MLA's `kv_b_proj` and vision towers are held as floats, whatever the checkpoint has.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from flax import nnx

from jaxserve.checkpoint.mapping.fused import fused_prefix
from jaxserve.checkpoint.mapping.names import pieces_of
from jaxserve.kernels.weight_formats import WeightFormat
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.moe import StackedLinear
from jaxserve.sharding.mesh import Layout


class Storage(NamedTuple):
    """How a part is to be held. Neighbours for which this is equal stay fused. The default is floats."""

    format: WeightFormat | None = None
    block: int = 0
    """The columns that share a scale in the checkpoint; 0 for all."""
    scale_dtype: np.dtype | None = None
    order: Hashable = None
    """Identifies the order of the columns, if they are sorted by group."""


class Projection(NamedTuple):
    linear: Linear
    parts: list[list[str]]
    """The checkpoint's modules that make up each part: one, or one for each expert."""

    @property
    def names(self) -> list[str]:
        return [name for part in self.parts for name in part]

    def store_as(self, storages: Sequence[Storage], layout: Layout) -> dict[str, Linear]:
        """Declares each part in its format. Returns, for each module that stays packed, what holds it."""
        runs = [(storage, len(list(run))) for storage, run in itertools.groupby(storages)]
        shares = layout.shares(self.linear.input_axes[0])
        held: dict[str, Linear] = {}
        for holder, (storage, count) in zip(self.linear.divide([count for _, count in runs]), runs, strict=True):
            # A group lies within one block of the checkpoint and one device's share, so edges need no special case.
            group = math.gcd(share_of(holder, layout), storage.block)
            if storage.format is None or group % storage.format.group_multiple:
                continue
            holder.store_as(storage.format, group, shares, storage.scale_dtype)
            if storage.order is not None:
                holder.reorder()
            held |= {name: holder for part in self.parts[holder.first_part :][:count] for name in part}
        return held


def share_of(linear: Linear, layout: Layout) -> int:
    """How many of a row's columns one device holds."""
    return math.prod(linear.input_shape) // layout.shares(linear.input_axes[0])


def projections(model: Decoder) -> list[Projection]:
    found = []
    for path, module in nnx.iter_graph(model):
        if isinstance(module, Linear) and module.quantizable and path[0] == "layers" and "sections" not in path:
            parts: dict[object, list[str]] = {}
            for piece in pieces_of(model, (*path, "weight"), (*module.output_shape, *module.input_shape)):
                name = fused_prefix(model, path) or piece.name.removesuffix(".weight")
                parts.setdefault(piece.place[1:] if isinstance(module, StackedLinear) else name, []).append(name)
            found.append(Projection(module, [list(dict.fromkeys(names)) for names in parts.values()]))
    return found
