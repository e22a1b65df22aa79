"""How a family says that its checkpoints hold all the parts of a fused `Linear` in one tensor."""

from collections.abc import Mapping
from typing import NamedTuple


class Fused(NamedTuple):
    prefix: str
    """The tensor's, with `*` for the layer number."""
    by_head: bool = False
    """Each KV head has its own rows of every part. Otherwise the parts lie end to end."""


type FusedTensors = Mapping[str, Fused]
"""By module path. A family declares these as `fused_tensors`; `tensor_names` still names the parts."""
