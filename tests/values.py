"""Values for property tests, and how to put one into a document."""

import copy
import math

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

EDGES = [
    *(None, True, False, 0, 1, 2, 3, 7, -1, 2**20, 2**31 - 1, 2**31, 2**64, 10**400),
    *(0.0, 0.5, 1.0, 16.0, 5e-324, 1e-40, 1e37, 1e300, math.inf, math.nan),
    *("", "1", "x", "\ud800", "\0", [], [0], [[]], ["x"], [None], {}, {"x": 1}),
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("019-a", max_size=2), inner, max_size=2),
    max_leaves=3,
)
VALUES = st.booleans().flatmap(lambda edge: st.sampled_from(EDGES) if edge else JSON)


def examples(count):
    """The same examples in every run. They share a test's fixtures."""
    return settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def paths_in(value, path=()):
    """The path of every value inside a document. The first item stands for a list."""
    items = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, inner in items:
        yield (*path, key)
        yield from paths_in(inner, (*path, key))


def with_value(document, path, value):
    document = inner = copy.deepcopy(document)
    for key in path[:-1]:
        inner = inner.setdefault(key, {}) if isinstance(inner, dict) else inner[key]
    inner[path[-1]] = value
    return document


def with_changed_bytes(data, places):
    """`data` with up to three bytes changed, among the first `places` or those listed."""
    byte = st.sampled_from([0, 1, 2, 8, 9, 127, 128, 255]) | st.integers(0, 255)
    places = st.sampled_from(range(places) if isinstance(places, int) else places)
    return st.dictionaries(places, byte, min_size=1, max_size=3).map(
        lambda changes: bytes(changes.get(place, old) for place, old in enumerate(data))
    )
