"""What the loader and the engine need of any model."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.kernels.ops import Need
from jaxserve.models.config import Settings

type TensorNames = Mapping[str, str | tuple[str, ...]]
"""Module path to checkpoint prefix, with `*` for a layer number. A fused module has one prefix for each part."""


class Fused(NamedTuple):
    """A checkpoint's tensor that holds all the parts of a fused `Linear`."""

    prefix: str
    """The tensor's, with `*` for the layer number."""
    by_head: bool = False
    """Each KV head has its own rows of every part. Otherwise the parts lie end to end."""


type FusedTensors = Mapping[str, Fused]
"""By module path. A family declares these as `fused_tensors`; `tensor_names` still names the parts."""


@dataclass(frozen=True)
class Origin:
    """Where a model came from.

    Any two compare equal, so that a model and its fine-tune have one tree structure, and can be mapped over together.
    """

    config_json: str = field(default="{}", compare=False, repr=False)
    source: Any = field(default=None, compare=False, repr=False)
    """The checkpoint's folder or repository, once it is loaded."""
    stored: Mapping[str, tuple[int, ...]] = field(default_factory=dict, compare=False, repr=False)
    """The shapes of that one's tensors, by its own names."""
    packed: bool = field(default=False, compare=False, repr=False)
    """Those were quantized, or became so."""


class Model(nnx.Module):
    origin = Origin()
    tensor_names: ClassVar[TensorNames] = {}
    other_spellings: ClassVar[Mapping[str, str]] = {}
    """Patterns in the tensor names of some checkpoints, and what the table has in their place. Applied in order.

    They are applied again to the names of stacked experts that were taken apart, so a result must match no pattern.
    """

    interleaves_experts: ClassVar[bool] = False
    """In a stack of its experts, gate and up alternate row by row, and a matrix of floats is `[inputs, outputs]`."""

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        """The model with shapes in place of weights."""
        raise NotImplementedError

    def respelled(self, tensor: str) -> str:
        """A checkpoint's name for a tensor, as `tensor_names` has it."""
        for old, new in self.other_spellings.items():
            tensor = re.sub(old, new, tensor)
        return tensor

    def stack_is_transposed(self, part: str, shape: tuple[int, ...]) -> bool:
        """Whether a stack of its experts' `gate_up` or `down` in floats is `[experts, inputs, outputs]`."""
        return self.interleaves_experts

    def name_in_transformers(self, name: str) -> str:
        """What transformers calls a checkpoint's module once it is loaded, which is the name that PEFT goes by."""
        return name

    def ignores(self, tensor: str) -> bool:
        """Whether a checkpoint may hold this tensor though no parameter takes it."""
        return False

    @property
    def dtype(self) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        """Flax's own prints every parameter."""
        leaves = jax.tree.leaves(self)
        if not all(hasattr(leaf, "dtype") for leaf in leaves):  # Such as optax's masks.
            return f"<{type(self).__name__} of {len(leaves)} leaves>"
        blocks = Counter(
            type(node).__name__ for path, node in nnx.iter_modules(self) if path[:1] == ("layers",) and len(path) == 3
        )
        kinds = ", ".join(f"{count} {name}" for name, count in blocks.items() if not name.endswith("Norm"))
        source, size = self.origin.source, sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
        return f"<{type(self).__name__}{f' from {source.name}' if source else ''}: {kinds}; {size / 1e6:,.1f} MB>"

    @property
    def kernel_needs(self) -> set[Need]:
        modules = (node for _, node in nnx.iter_graph(self) if isinstance(node, nnx.Module))
        return {need for module in modules for need in getattr(module, "needs", ())}
