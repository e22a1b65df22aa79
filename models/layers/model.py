"""What the loader and the engine need of any model."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from flax import nnx
from jax.typing import DTypeLike

from jaxserve.kernels.ops import Need
from jaxserve.models.config import Settings

type TensorNames = Mapping[str, str | tuple[str, ...]]
"""Module path to checkpoint prefix, with `*` for a layer number. A fused module has one prefix for each part."""


class Model(nnx.Module):
    tensor_names: ClassVar[TensorNames] = {}
    other_spellings: ClassVar[Mapping[str, str]] = {}
    """Patterns in the tensor names of some checkpoints, and what the table has in their place. Applied in order."""

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        """The model with shapes in place of weights."""
        raise NotImplementedError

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
