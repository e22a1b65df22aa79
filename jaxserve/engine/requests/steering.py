"""Vectors that a request adds to the model's hidden states."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxserve.api import checks
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.layers.decoder import DecoderConfig
from jaxserve.models.layers.edits import among, state_index


class Steering(NamedTuple):
    indices: list[int]
    vectors: np.ndarray
    where: np.ndarray
    """For each position that the request can reach."""

    @classmethod
    def parse(cls, steering: Any, positions: Any, length: int, most: int, config: DecoderConfig) -> "Steering | None":
        if steering is None:
            if positions is not None:
                raise InvalidArgumentError("steering_positions has no use without steering. Leave it out.")
            return None
        if not isinstance(steering, Mapping) or not steering:
            raise checks.refuse("steering", steering, "a dict from the number of a hidden state to a vector")
        vectors: dict[int, Any] = {}
        for key, value in steering.items():
            index = state_index("steering", key, config.num_layers)
            vectors[index] = vectors.get(index, 0) + checks.floats(f"steering[{key}]", value, config.hidden_size)
        where = among("steering_positions", slice(None) if positions is None else positions, np.arange(most), length)
        return cls(sorted(vectors), np.stack([vectors[index] for index in sorted(vectors)]), where)

    @property
    def digest(self) -> bytes:
        edges = np.flatnonzero(np.diff(self.where, prepend=False))
        return hashlib.sha256(repr((self.indices, edges.tolist())).encode() + self.vectors.tobytes()).digest()
