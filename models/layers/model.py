"""What the loader and the engine need of any model."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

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


class Model(nnx.Module):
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

    @property
    def kernel_needs(self) -> set[Need]:
        modules = (node for _, node in nnx.iter_graph(self) if isinstance(node, nnx.Module))
        return {need for module in modules for need in getattr(module, "needs", ())}
