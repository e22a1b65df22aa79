import pytest

from benchmarks.common.limits import BYTES_PER_SECOND, Costs
from benchmarks.common.shapes import SHAPES
from benchmarks.common.workloads import workloads


def test_a_mixtures_first_token_has_to_read_every_expert():
    """DeepSeek-V2-Lite has 15.7 billion parameters, of which only the embedding is not read whole."""
    limit = workloads()["first-token-1024"].limit(Costs.of(SHAPES["deepseek-v2-lite"]))
    assert limit == pytest.approx(1e3 * 2 * (15.7e9 - 102_400 * 2048) / BYTES_PER_SECOND, rel=0.005)
