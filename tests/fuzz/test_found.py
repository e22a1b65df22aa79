"""The fuzzer's seeds are sound, and what it has found stays mended."""

import tracemalloc
from pathlib import Path

import pytest

from tests.fuzz.seeds import seeds_of
from tests.fuzz.targets import TARGETS, feed


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_are_read(name, tmp_path):
    seeds = seeds_of(name, tmp_path)
    assert seeds
    for seed in seeds:
        TARGETS[name](seed, tmp_path)


@pytest.mark.parametrize("file", sorted(Path(__file__).with_name("found").iterdir()), ids=lambda file: file.name)
@pytest.mark.timeout(20)
def test_an_input_gives_a_result_or_our_error_in_little_memory(file, tmp_path):
    tracemalloc.start()
    try:
        feed(file.name.partition("-")[0], file.read_bytes(), tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
