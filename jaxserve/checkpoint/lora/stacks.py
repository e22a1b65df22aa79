"""Adapters on routed experts. PEFT has two layouts for them, and an `Adapter` has a first axis of experts."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxserve.errors import CheckpointError

STACKS = ("gate_up_proj", "down_proj")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w3|w2)")
_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def is_stack(name: str) -> bool:
    return name.endswith(tuple(f".experts.{stack}" for stack in STACKS))


def by_expert(module: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """PEFT's A has each expert's rows together, but its B has the experts as the faster axis of its columns."""
    a, b = module["A"], module["B"]
    return {"A": a.reshape(-1, rank, a.shape[1]), "B": b.reshape(len(b), rank, -1).transpose(2, 0, 1)}


def side_by_side(module: Mapping[str, Any]) -> dict[str, Any]:
    a, b = module["A"], module["B"]
    return {"A": a.reshape(-1, a.shape[2]), "B": b.transpose(1, 2, 0).reshape(b.shape[1], -1)}


def join_experts(modules: dict[str, dict[str, Any]], scales: dict[str, float]) -> None:
    """Makes stacks of the modules that transformers 4 has for each expert. Gate and up each get a share of the rank."""
    found: dict[str, dict[str, dict[int, Any]]] = {}
    for name in list(scales):
        if match := _ONE_EXPERT.fullmatch(name):
            module = modules.pop(name)
            if "magnitude" in module:
                raise CheckpointError(f"The adapter has DoRA on the routed expert {name}. Merge it with PEFT.")
            part = found.setdefault(match[1], {}).setdefault(_PARTS.get(match[3], match[3]), {})
            part[int(match[2])] = module["A"], module["B"] * scales.pop(name)
    for prefix, parts in found.items():
        stacks = {part: _stacked(f"{prefix}.N.{part}", experts) for part, experts in parts.items()}
        joined = {"down_proj": stacks.pop("down_proj")} if "down_proj" in stacks else {}
        if stacks:
            if len({(*a.shape[::2], b.shape[1]) for a, b in stacks.values()}) > 1:
                raise CheckpointError(f"The adapter's gate and up for {prefix} differ in shape. Save it again.")
            sides = {"gate_proj": (0, 1), "up_proj": (1, 0)}
            halves = [
                np.pad(b, ((0, 0), np.multiply(sides[part], b.shape[1]), (0, 0))) for part, (_, b) in stacks.items()
            ]
            joined["gate_up_proj"] = np.concatenate([a for a, _ in stacks.values()], 1), np.concatenate(halves, 2)
        for stack, (a, b) in joined.items():
            modules[f"{prefix}.{stack}"], scales[f"{prefix}.{stack}"] = {"A": a, "B": b}, 1.0


def _stacked(name: str, experts: Mapping[int, Any]) -> tuple[np.ndarray, np.ndarray]:
    if max(experts) >= len(experts) or len({(a.shape, b.shape) for a, b in experts.values()}) > 1:
        raise CheckpointError(f"The adapter must change {name} for every expert, with one rank. Merge it with PEFT.")
    a, b = (np.stack(each) for each in zip(*(experts[number] for number in sorted(experts)), strict=True))
    return a, b
