"""What rank 0's worker tells the other hosts. Each has its own copy of an adapter, which a message names by number."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxserve.engine.adapters import Loaded
from jaxserve.engine.step.banks import LoraInput
from jaxserve.engine.step.inputs import StepInput
from jaxserve.sharding.hosts import Hosts

WARM_UP, STOP = "warm up", "stop"
"""Its messages besides steps, their masks and calls."""


class Messenger:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts, self._dropped = hosts, deque[int]()

    def watch(self, adapter: Loaded) -> None:
        """Once rank 0 has no more use for it, the next step tells the others."""
        if self._hosts.count > 1:
            weakref.finalize(adapter, self._dropped.append, adapter.number)

    def send_step(self, step: StepInput) -> None:
        if self._hosts.count > 1:
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            self._hosts.send(_each_adapter(step, lambda adapter: adapter.number) | {"dropped": dropped})

    def send_unembed(self, states: np.ndarray, adapter: Loaded | None) -> None:
        self._hosts.send({"call": "unembed", "states": states, "adapter": adapter and adapter.number})


def with_adapters(message: dict[str, Any], loaded: dict[int, Loaded]) -> Any:
    """The step that was sent. It also takes those that were dropped out of `loaded`."""
    for number in message["dropped"]:
        loaded.pop(number, None)
    step = _each_adapter(message, loaded.__getitem__)
    if step["variant"] and (lora := step["variant"]["lora"]):
        step["variant"]["lora"] = LoraInput(tuple(map(tuple, lora[0])), *lora[1:])
    return step


def _each_adapter(step: Any, change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy, with lists in place of tuples."""

    def with_heads(part: Any) -> dict[str, Any]:
        return {**part, "logit_hooks": [[change(adapter), rows] for adapter, rows in part["logit_hooks"]]}

    step = with_heads(step) | {"prompt_scores": list(map(with_heads, step["prompt_scores"]))}
    step["images"] = [each | {"adapter": each["adapter"] and change(each["adapter"])} for each in step["images"]]
    if step["variant"] and (lora := step["variant"]["lora"]):
        slots = ([[slot, change(adapter)] for slot, adapter in pairs] for pairs in lora[1:])
        step["variant"] = step["variant"] | {"lora": [list(map(list, lora[0])), *slots]}
    return step
