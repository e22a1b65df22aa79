"""Which numbers of devices a model can be split over, and what each then holds."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.errors import InvalidArgumentError, gigabytes
from jaxserve.models.config import Arrangement, Settings
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.model import Origin
from jaxserve.models.layers.params import parameters
from jaxserve.models.registry import build_model
from jaxserve.sharding.mesh import Layout, Sizes

_NAMES = {"heads": "{} attention heads", "mlp": "MLP width of {}", "expert_mlp": "experts' width of {}"}
_MOST_DEVICES = 1024
_USUAL = Arrangement()


class Splitter:
    """Builds one config's model, with shapes in place of weights, for any sizes that divide it."""

    def __init__(
        self,
        config: Mapping[str, Any],
        dtype: DTypeLike,
        arrangement: Arrangement = _USUAL,
        finish: Callable[[Decoder, Layout], None] | None = None,
        make: Callable[[Settings, DTypeLike], Any] = build_model,
    ) -> None:
        """`finish` changes each model that is built, such as to quantized shapes. A draft has its own `make`."""
        self._make = make
        self._config, self._dtype, self._arrangement, self._finish = config, dtype, arrangement, finish
        settings = Settings(config, arrangement=Arrangement(fuse_shared=False))
        self.whole: Decoder = make(settings, dtype)
        self.keys_read = settings.read
        self._extents: dict[str | None, set[int]] = defaultdict(set)
        for _, param in parameters(self.whole):
            for axis, size in zip(param.logical_axes, param.shape, strict=True):
                self._extents[axis].add(size)
        self._extents["heads"] = {layer.attention.heads for layer in self.whole.layers}  # KV heads can be copied.
        self._experts = math.gcd(*self._extents["experts"])

    def build(self, sizes: Sizes) -> Decoder:
        self._check(sizes)
        # Only some devices would hold the shared experts, though every token needs them.
        fuse = self._arrangement.fuse_shared and sizes.ep_size == 1
        arrangement = self._arrangement._replace(shares=sizes.tp_size // sizes.dp_size, fuse_shared=fuse)
        model = self._make(Settings(self._config, arrangement=arrangement), self._dtype)
        model.origin = Origin(json.dumps(dict(self._config)))
        if self._finish is not None:
            self._finish(model, Layout.of(sizes))
        return model

    def what_fits(self, tried: Sizes, fits: Callable[[Decoder, Layout], bool]) -> str:
        """The remedy for a model that is too big for `tried`."""
        if self.whole.dtype.itemsize > 2:
            narrow = Splitter(self._config, jnp.bfloat16, self._arrangement, self._finish, self._make)
            if fits(narrow.build(tried), Layout.of(tried)):
                return "It fits with dtype='bfloat16'."
        for sizes in self._candidates():
            if fits(self.build(sizes), Layout.of(sizes)):
                return f"It fits {sizes.tp_size} such devices with {sizes}; add nnodes if they are on several hosts."
        return "No number of such devices would hold it: use larger ones, or a smaller model."

    def _candidates(self) -> Iterator[Sizes]:
        """For 1, 2, 4, ... devices: the layout with the fewest copies of the weights, if any divides the model."""
        powers = [1 << bits for bits in range(_MOST_DEVICES.bit_length())]
        for devices in powers:
            ep_size = math.gcd(devices, self._experts or 1)
            options = (Sizes(devices, ep_size, dp_size) for dp_size in powers if dp_size <= devices)
            if sizes := next((sizes for sizes in options if self._uneven(sizes) is None), None):
                yield sizes

    def _check(self, sizes: Sizes) -> None:
        if sizes.ep_size > 1 and not self._experts:
            raise InvalidArgumentError(f"ep_size={sizes.ep_size} needs a model with experts, and this one is dense.")
        if self._experts % sizes.ep_size:
            raise InvalidArgumentError(
                f"ep_size={sizes.ep_size} does not divide the {self._experts} experts. "
                f"These do: {', '.join(map(str, _divisors(self._experts)))}."
            )
        if uneven := self._uneven(sizes):
            counts = (sizes.dp_size * each for each in _divisors(math.gcd(*self._extents["heads"])))
            even = [n for n in counts if n % sizes.ep_size == 0 and not self._uneven(sizes._replace(tp_size=n))]
            beside = "" if sizes.ep_size == sizes.dp_size == 1 else "With this ep_size and dp_size, "
            remedy = f"tp_size may be {', '.join(map(str, even))}" if even else "no tp_size does; change one of them"
            raise InvalidArgumentError(f"{sizes} does not divide the {uneven}. {beside}{remedy}.")

    def _uneven(self, sizes: Sizes) -> str | None:
        """What these sizes cannot split, if anything."""
        layout = Layout.of(sizes)
        for axis, name in _NAMES.items():
            for extent in sorted(self._extents[axis]):
                if extent % layout.shares(axis):
                    return f"{name.format(extent)} into {layout.shares(axis)} equal parts"
        return None


def weight_bytes_each(model: nnx.Module, layout: Layout) -> int:
    """What one device holds."""
    return sum(layout.values_each(p.shape, p.logical_axes) * p.dtype.itemsize for _, p in parameters(model))


def weights_need(model: Decoder, layout: Layout, free: int) -> str:
    each = " on each device" if layout.mesh.size > 1 else ""
    needed = gigabytes(weight_bytes_each(model, layout))
    return f"needs {needed}{each} for its weights, and a device has {gigabytes(free)} free"


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
