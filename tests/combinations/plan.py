"""The features and the refusals that the manual lists, and sets of features that cover all other pairs."""

import itertools
import random
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs" / "combinations.md"
_ROWS = [
    [cell.strip() for cell in line.replace("`", "").strip("|").split("|")]
    for line in _PAGE.read_text().splitlines()
    if line.startswith("| ")
]
_KINDS = {row[0]: row[1].split(", ") for row in _ROWS if len(row) == 2}
FAMILIES, WEIGHTS, DEVICES, DRAFTS = (_KINDS[kind] for kind in ("Family", "Weights", "Devices", "Draft"))
SWITCHES = _KINDS["Any number of"]
REFUSED = {(row[0], other): row[2] for row in _ROWS if len(row) == 4 for other in row[1].split(", ")}
del REFUSED["Feature", "With"]


def pairs_of(features):
    return set(map(frozenset, itertools.combinations(features, 2)))


def allowed(features):
    return not any(first in features and second in features for first, second in REFUSED)


def _bases(devices):
    return list(filter(allowed, itertools.product(FAMILIES, WEIGHTS, devices, DRAFTS)))


def possible_pairs(devices=DEVICES):
    extended = ((*base, *two) for base in _bases(devices) for two in itertools.combinations(SWITCHES, 2))
    return set().union(*map(pairs_of, filter(allowed, extended)))


def covering(devices=DEVICES):
    """Greedy. A switch is on only where it adds a pair, and few are, since each doubles the programs to compile."""
    missing, bases, cases = possible_pairs(devices), _bases(devices), []

    def gain(features):
        return len(pairs_of(features) & missing)

    def with_switches(features):
        for _ in range(3):
            options = [(*features, switch) for switch in SWITCHES if switch not in features]
            best = max(filter(allowed, options), key=gain)
            if gain(best) > gain(features):
                features = best
        return features

    while missing:
        ranked = sorted(bases, key=lambda base: (-gain(base), -gain((*base, *SWITCHES))))
        left = set(min(map(sorted, missing)))
        holding = ((*base, *sorted(left - set(base))) for base in ranked if left <= {*base, *SWITCHES})
        forced = next(filter(allowed, holding))
        cases.append(max(map(with_switches, [*ranked[:12], forced]), key=gain))
        missing -= pairs_of(cases[-1])
    return cases


def drawn(seed):
    chance = random.Random(seed)
    features = chance.choice(_bases(DEVICES))
    for switch in chance.sample(SWITCHES, chance.randint(1, 5)):
        features += (switch,) * allowed((*features, switch))
    return features


def smallest_with(pair):
    """The plainest features that hold a refused pair."""
    plain = [next((f for f in pair if f in kind), kind[0]) for kind in (FAMILIES, WEIGHTS, DEVICES, DRAFTS)]
    if pair[0] == "Images" and pair[1] not in FAMILIES:
        plain[0] = "Gemma 3"
    return (*plain, *(feature for feature in pair if feature in SWITCHES))
