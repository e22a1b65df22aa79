"""The weights that an engine serves, which may wait on the host while something else has their memory."""

import weakref
from typing import Any

import jax
import numpy as np

from jaxserve.engine.step.programs.state import Shapes
from jaxserve.errors import EngineError
from jaxserve.models.classifier import DecoderClassifier
from jaxserve.models.layers.decoder import OwnWeights


class Parked:
    """A copy of an array on the host. The devices' memory is free once nobody else holds the array."""

    def __init__(self, array: jax.Array) -> None:
        self._values, self._sharding, self._original = np.array(array), array.sharding, weakref.ref(array)

    def restore(self) -> jax.Array:
        """The original if somebody kept it, so that the devices never hold it twice."""
        original = self._original()
        if original is not None and not original.is_deleted():
            return original
        return jax.block_until_ready(jax.device_put(self._values, self._sharding))


class ServedWeights:
    """The target's and then the draft's, kept flat: walking the modules would cost more than a step."""

    def __init__(self, leaves: list[jax.Array], shapes: Shapes) -> None:
        self._shapes = shapes
        self._parked: list[Any] = []
        self._serve(leaves)

    @property
    def released(self) -> bool:
        return bool(self._parked)

    def module(self, draft: bool = False) -> Any:
        """A new module over the served arrays: the target's, or the draft model's if there is one."""
        if not (weights := list(self.all)):
            if self._parked:
                raise EngineError("The weights are released. Call resume_memory_occupation(tags=['weights']) first.")
            raise EngineError("The engine was shut down. Create a new one, or use jaxserve.load_model.")
        model, drafter = self._shapes.structure.unflatten(weights)
        return getattr(drafter, "draft", None) if draft else model

    def all_with(self, own: OwnWeights) -> list[jax.Array]:
        model, drafter = self._shapes.structure.unflatten(self.all)
        return jax.tree.leaves((model.with_weights(own), drafter))

    def replace(self, leaves: list[Any], draft: bool) -> None:
        """`leaves` are the target's or the draft's. If some are `Parked`, the weights then count as released."""
        weights = self.all[: -len(leaves)] + leaves if draft else leaves + self.all[len(leaves) :]
        if any(isinstance(leaf, Parked) for leaf in leaves):
            self._park(weights)
        else:
            self._serve(weights)

    def release(self) -> None:
        if not self._parked:
            self._park([Parked(weight) for weight in self.all])

    def resume(self) -> None:
        if self._parked:
            self._serve([each.restore() if isinstance(each, Parked) else each for each in self._parked])
            self._parked = []

    def clear(self) -> None:
        """In place, since the frames of a stored exception may still refer to the lists."""
        for weights in (self._parked, self.all, self.outer):
            weights.clear()

    def _serve(self, weights: list[jax.Array]) -> None:
        self.all, self.outer = weights, [weights[index] for index in self._shapes.outer]
        # The host multiplies a request's last state by this.
        model = self.module()
        self.classifier = (
            np.array(model.score.weight[...], np.float32) if isinstance(model, DecoderClassifier) else None
        )

    def _park(self, weights: list[Any]) -> None:
        self._parked, self.all, self.outer = weights, [], []
