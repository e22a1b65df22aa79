"""Which checkpoint tensors make up which parameter, by the family's table of names."""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.model import Model
from jaxserve.models.layers.moe import StackedLinear


class Overlap(NamedTuple):
    """With the tensor seen as an array of `shape`, `target` takes the block that begins at `starts`."""

    target: np.ndarray
    shape: tuple[int, ...]
    starts: tuple[int, ...]


class Piece(NamedTuple):
    """A checkpoint tensor, and the part of a parameter that it fills."""

    name: str
    shape: tuple[int, ...]
    place: tuple[slice, ...]
    by_columns: bool = False
    """The part is a stack of matrices that the tensor holds side by side."""

    def view(self, parameter: np.ndarray) -> np.ndarray:
        """The part, with its values in the tensor's order."""
        return parameter[self.place].swapaxes(0, 1) if self.by_columns else parameter[self.place]

    def within(self, shape: tuple[int, ...], bounds: Sequence[range], shard: np.ndarray) -> Overlap | None:
        """What of the tensor lies in `shard`, which holds `bounds` of a parameter of `shape`."""
        if not shape:
            return Overlap(shard.reshape(1), (1,), (0,))
        parts = [
            range(size)[place] for size, place in zip(shape, (*self.place, *[slice(None)] * len(shape)), strict=False)
        ]
        starts, places = [], []
        for part, bound in zip(parts, bounds, strict=True):
            starts.append(bisect.bisect_left(part, bound.start))
            if not (inside := part[starts[-1] : bisect.bisect_left(part, bound.stop)]):
                return None
            places.append(slice(inside[0] - bound.start, inside[-1] + 1 - bound.start, inside.step))
        order = [1, 0, *range(2, len(shape))] if self.by_columns else list(range(len(shape)))
        target = shard[tuple(places)].transpose(order)
        return Overlap(target, tuple(len(parts[axis]) for axis in order), tuple(starts[axis] for axis in order))


def pieces_of(model: Model, path: tuple[Any, ...], shape: tuple[int, ...]) -> Iterator[Piece]:
    """The checkpoint tensors that make up the parameter at `path`."""
    *steps, leaf = path
    module: Any = model
    for step in steps:
        module = module[step] if isinstance(step, int) else getattr(module, step)
    if "sections" in steps:  # A section goes by the names of the projection that it is part of.
        steps = steps[:-2]

    def prefixes(*steps: Any) -> list[str]:
        found = model.tensor_names[".".join("*" if isinstance(step, int) else step for step in steps)]
        numbers = [step for step in steps if isinstance(step, int)]
        names = [name.replace("*", "{}").format(*numbers) for name in ([found] if isinstance(found, str) else found)]
        return names[module.first_part :][: len(module.parts[1])] if getattr(module, "parts", None) else names

    def one(index: int) -> slice:
        return slice(index, index + 1)

    if leaf == "order" and isinstance(module, StackedLinear):  # The parts have one order, so each fills all of it.
        for expert in range(shape[0]):
            for prefix in prefixes(
                *steps[:-1], "experts" if expert < shape[0] - module.shared else "shared", steps[-1]
            ):
                yield Piece(f"{prefix.replace('#', str(expert))}.order", shape[1:], (one(expert),))
    elif leaf == "order":
        yield from (Piece(f"{prefix}.order", shape, ()) for prefix in prefixes(*steps))
    elif isinstance(module, StackedLinear):
        routed, own = shape[0] - module.shared, shape[-1:] if leaf == "bias" else shape[-2:]
        for part, prefix in enumerate(prefixes(*steps[:-1], "experts", steps[-1])):
            for expert in range(routed):
                place: tuple[slice, ...] = (one(expert), one(part)) if module.parts else (one(expert),)
                yield Piece(f"{prefix.replace('#', str(expert))}.{leaf}", own, place)
        shared = slice(routed, None)
        for part, prefix in enumerate(prefixes(*steps[:-1], "shared", steps[-1]) if module.shared else ()):
            if module.parts:
                yield Piece(f"{prefix}.{leaf}", (module.shared * shape[-2], shape[-1]), (shared, one(part)))
            else:
                yield Piece(f"{prefix}.{leaf}", (shape[-2], module.shared * shape[-1]), (shared,), True)
    elif isinstance(module, Linear):
        axis, sizes = module.parts or (0, shape[:1])
        outputs, inputs = math.prod(shape[: module.output_rank]), shape[module.output_rank :]
        start = 0
        for prefix, size, copies in zip(prefixes(*steps), sizes, module.copies or [1] * len(sizes), strict=True):
            rows = outputs // shape[axis] * size // copies
            for copy in range(copies):
                place = (*[slice(copy, None, copies), *[slice(None)] * axis][:axis], slice(start, start + size))
                yield Piece(f"{prefix}.{leaf}", (rows, math.prod(inputs)) if inputs else (rows,), place)
            start += size
    elif leaf in ("weight", "bias") and hasattr(module, "weight"):
        yield Piece(f"{prefixes(*steps)[0]}.{leaf}", shape, ())
    else:
        yield Piece(prefixes(*path)[0], shape, ())
