"""What a request asks to see of the model's insides."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxserve.api import checks
from jaxserve.api.results import MetaInfo
from jaxserve.engine.hooks import LoadedHooks, result_key
from jaxserve.models.layers.decoder import DecoderConfig
from jaxserve.models.layers.edits import among, state_index
from jaxserve.models.sites import FINAL, LOGITS, Sites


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
class CapturedStates:
    """One sample's `return_hidden_states` and `return_logits`."""

    form: bool | str | list[int]
    """The value of `return_hidden_states`."""
    logits_at: object
    final: int
    """The number of the last hidden state, from which the logits are computed."""
    states: dict[int, PerToken]
    logits: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def parse(cls, form: Any, logits_at: Any, length: int, config: DecoderConfig) -> "CapturedStates | None":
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

    def results(self, end: int) -> MetaInfo:
        meta: MetaInfo = {} if self.logits_at is None else {"logits": self.logits}
        if isinstance(self.form, list):
            meta["hidden_states"] = {index: self.states[index % (self.final + 1)].before(end) for index in self.form}
        elif self.form:
            states = self.states[self.final].before(end)
            meta["hidden_states"] = states if self.form is True else states[-1].copy() if len(states) else None
        return meta


class CapturedSites:
    """One sample's `capture`, and what its hooks return. Logits are computed at its end, from the final states."""

    def __init__(self, captured: list[str], hooks: LoadedHooks | None, sites: Sites, hidden_size: int) -> None:
        traced = hooks.code.at if hooks else {}
        returning = {site: each.returns for site, each in traced.items() if each.returns is not None}
        self.values = {site: _per_token(sites[site]) for site in captured}
        self.returned = {site: _per_token(like) for site, like in returning.items()}
        self.final = PerToken((hidden_size,), np.float32) if LOGITS in (*captured, *returning) else None

    @property
    def from_trunk(self) -> dict[str, PerToken]:
        """The sites that a step has to capture for it."""
        return _but_logits(self.values) | ({} if self.final is None else {FINAL: self.final})

    def by_record(self, hooks: int) -> dict[str, PerToken]:
        """By the keys of a step's records, in which its set of hooks has this number."""
        return self.from_trunk | {result_key(hooks, site): each for site, each in _but_logits(self.returned).items()}

    def results(self, end: int) -> MetaInfo:
        values, returned = (
            {site: each.before(end) for site, each in kind.items()} for kind in (self.values, self.returned)
        )
        meta: MetaInfo = {"captured": values} if values else {}
        return meta | {"hook_results": returned} if returned else meta


def _per_token(like: Any) -> PerToken:
    return PerToken(like.shape, np.float32 if jnp.issubdtype(like.dtype, jnp.floating) else like.dtype)


def _but_logits(records: dict[str, PerToken]) -> dict[str, PerToken]:
    return {site: record for site, record in records.items() if site != LOGITS}
