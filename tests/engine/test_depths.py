"""The choice of how many tokens to draft, against simulated drafts and clocks."""

import itertools
import random
from collections import Counter

import pytest

from jaxserve.engine.scheduling.pacing import Kind, Pacer

pytestmark = pytest.mark.chooses_depth
DEPTHS = [1, 2, 3, 5, 7, 15]
COSTS = {
    "a cheap draft on a GPU": lambda depth: 1 + 0.055 * depth,
    "a block draft": lambda depth: 1 + 0.35 * (depth > 0) + 0.005 * depth,
    "a full batch, or a CPU": lambda depth: 1 + 0.7 * depth,
}


class Simulation:
    """As in the engine, a dispatch is chosen before the one ahead of it has been read."""

    def __init__(self, requests, cost):
        self.requests, self.cost, self.pacer, self.luck = requests, cost, Pacer(DEPTHS[-1]), random.Random(0)
        self.now = self.ahead = 0

    def speed(self, acceptance, steps):
        """Over that of plain decoding."""
        started, tokens = self.now, 0
        for _ in range(steps):
            depth, self.ahead = self.ahead, self.pacer.depths.choose(self.requests, DEPTHS, 1)
            runs = (itertools.takewhile(lambda _: self.luck.random() < acceptance, range(depth)) for _ in range(8))
            accepted = [len(list(run)) for run in runs][: self.requests]
            self.now += self.cost(depth) * self.luck.uniform(0.98, 1.02)
            self.pacer.count(Kind(self.requests, depth), 1, self.now, device_waited=False)
            self.pacer.depths.count_steps(1, Counter([(depth, n) for n in accepted] * max(self.requests // 8, 1)))
            tokens += 1 + sum(accepted) / len(accepted)
        return tokens / (self.now - started)

    def best(self, acceptance):
        return max(sum(acceptance**n for n in range(depth + 1)) / self.cost(depth) for depth in (0, *DEPTHS))


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("requests", [1, 256])
def test_a_useless_draft_costs_under_three_percent_and_is_taken_up_when_it_improves(cost, requests):
    simulation = Simulation(requests, COSTS[cost])
    simulation.speed(0, 100)
    assert simulation.speed(0, 5000) > 0.97
    simulation.speed(0.9, 1500)
    assert simulation.speed(0.9, 1500) > 0.9 * simulation.best(0.9)


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("acceptance", [0.3, 0.6, 0.8])
def test_the_speed_is_near_that_of_the_best_fixed_depth(cost, acceptance):
    simulation = Simulation(8, COSTS[cost])
    simulation.speed(acceptance, 100)
    assert simulation.speed(acceptance, 2000) > 0.96 * simulation.best(acceptance)


def test_plain_steps_that_were_slow_at_first_do_not_keep_a_useless_draft_going():
    usual = COSTS["a cheap draft on a GPU"]
    simulation = Simulation(1, lambda depth: usual(depth) if depth else 3)
    simulation.speed(0, 50)
    simulation.cost = usual
    simulation.speed(0, 200)
    assert simulation.speed(0, 500) > 0.97


@pytest.mark.parametrize("compile_turns", [0, 40])
def test_a_draft_that_pays_only_in_a_loop_is_kept(compile_turns):
    """A dispatch takes the host 3 ms with a draft and 1.2 without. The device needs 1 and 0.7 for each step."""
    pacer, now, turns, speeds = Pacer(3), 0, Counter(), []
    for _ in range(400):
        kind = Kind(1, pacer.depths.choose(1, [3], 1))
        turns[kind] += (usual := pacer.steps(kind)) > 1
        compiling = 0 < turns[kind] <= compile_turns
        steps = 1 if compiling else usual
        host, device = (3, steps) if kind.depth else (1.2, 0.7 * steps)
        now += max(host, device) / 1000
        pacer.count(kind, steps, now, device_waited=host > device, compiling=compiling)
        pacer.depths.count_steps(steps, Counter({(3, 1): steps} if kind.depth else {}))
        speeds.append(steps * (1 + bool(kind.depth)) / max(host, device))
    assert set(speeds[200:]) == {2}
