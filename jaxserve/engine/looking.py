"""What a request asks to see of the model's insides, and what it adds to them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxserve.engine import checks
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.layers.decoder import DecoderConfig
from jaxserve.models.layers.edits import among, state_index


class PerToken:
    """A value for each position from `start` on, collected step by step."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, start: int = 0) -> None:
        self.start = self.end = start
        self._runs = [np.empty((0, *shape), dtype)]

    def add(self, start: int, values: np.ndarray) -> None:
        """Positions that are recomputed after a preemption keep their first record."""
        self._runs.append(values[self.end - start :].astype(self._runs[0].dtype))
        self.end += len(self._runs[-1])

    def before(self, end: int) -> np.ndarray:
        return np.concatenate(self._runs[:])[: max(end - self.start, 0)]


@dataclass
class Looking:
    """One sample's `return_hidden_states` and `return_logits`."""

    form: bool | str | list[int]
    logits_at: object
    final: int
    states: dict[int, PerToken]
    logits: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def parse(cls, form: Any, logits_at: Any, length: int, config: DecoderConfig) -> "Looking | None":
        form = False if form is None else checks.as_list(form)
        logits_at = slice(-1, None) if logits_at is True else None if logits_at is False else logits_at
        final, starts = config.num_layers, {}
        if logits_at is not None:
            chosen = np.flatnonzero(among("return_logits", logits_at, np.arange(length), length))
            starts[final] = chosen[0] if len(chosen) else length
        if isinstance(form, list) and form:
            starts |= {state_index("return_hidden_states", index, final): 0 for index in form}
        elif form is True or form == "last":
            starts[final] = min(starts.get(final, length), 0 if form is True else length - 1)
        elif form is not False:
            raise checks.refuse("return_hidden_states", form, "True, 'last' or a list of the hidden states' numbers")
        states = {index: PerToken((config.hidden_size,), np.float32, int(start)) for index, start in starts.items()}
        return cls(form, logits_at, final, states) if states else None

    def for_logits(self, prompt_length: int, end: int) -> tuple[list[int], np.ndarray]:
        """The chosen positions before `end`, and their final states."""
        record = self.states[self.final]
        states = record.before(end)
        positions = np.arange(len(states)) + record.start
        chosen = among("return_logits", self.logits_at, positions, prompt_length)
        return positions[chosen].tolist(), states[chosen]

    def results(self, end: int) -> dict[str, Any]:
        meta: dict[str, Any] = {} if self.logits_at is None else {"logits": self.logits}
        if isinstance(self.form, list):
            meta["hidden_states"] = {index: self.states[index % (self.final + 1)].before(end) for index in self.form}
        elif self.form:
            states = self.states[self.final].before(end)
            meta["hidden_states"] = states if self.form is True else states[-1].copy() if len(states) else None
        return meta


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
