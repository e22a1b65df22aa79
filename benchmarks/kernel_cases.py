"""Problems for the tuned kernels, and one way to time them: many launches back to back, on data larger than L2."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.shapes import BYTES_PER_SECOND, FLOPS_PER_SECOND
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import PagedBatch

LAUNCHES = 16
PAGE_SIZE = 64


def microseconds(launch_all: Callable[[], object], wait: Callable[[Any], object]) -> float:
    """The median time of one launch. `launch_all` queues `LAUNCHES` of them."""
    wait(launch_all())
    times = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(8):
            last = launch_all()
        wait(last)
        times.append((time.perf_counter() - started) / (8 * LAUNCHES) * 1e6)
    return statistics.median(times)


def random_array(*shape: int, std: float = 1.0) -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape), impl="rbg"), shape, jnp.bfloat16) * std


def repeated(op: Callable[..., jax.Array], first: jax.Array, *rest: Any) -> Callable[[], Any]:
    """Compiles `LAUNCHES` calls of `op` into one program, which shares their planning as the layers of a step do."""
    firsts = [first.copy() for _ in range(LAUNCHES)]  # Separate arguments, so that XLA cannot merge the calls.
    program = jax.jit(lambda firsts, *rest: [op(first, *rest) for first in firsts]).lower(firsts, *rest).compile()
    return lambda: program(firsts, *rest)


@dataclass(frozen=True)
class AttentionCase:
    """Each request has `new` query tokens at the end of its context. Its pages are scattered over the pool."""

    contexts: Sequence[int]
    new: int = 1
    kv_heads: int = 8
    group: int = 4
    dim: int = 128

    def page_table(self) -> np.ndarray:
        width = -(-max(self.contexts) // PAGE_SIZE)
        return np.random.default_rng(0).permutation(len(self.contexts) * width).reshape(-1, width).astype(np.int32)

    def batch(self) -> PagedBatch:
        rows = len(self.contexts)
        arrays = (np.full(rows, self.new), self.contexts, np.arange(rows), self.page_table(), np.zeros(rows * self.new))
        return PagedBatch(*(jnp.asarray(array, jnp.int32) for array in arrays))

    def arguments(self) -> tuple[Any, ...]:
        q = random_array(len(self.contexts) * self.new, self.kv_heads, self.group, self.dim)
        return q, random_array(self.page_table().size, PAGE_SIZE, self.kv_heads, 2, self.dim), self.batch()

    def call(self, ops: Ops) -> Callable[..., jax.Array]:
        return lambda *arguments: ops["paged_attention"](*arguments, scale=self.dim**-0.5)

    @property
    def flops(self) -> float:
        pairs = sum(self.new * (context - (self.new - 1) / 2) for context in self.contexts)
        return 4 * pairs * self.kv_heads * self.group * self.dim

    @property
    def bytes(self) -> float:
        return 4 * sum(self.contexts) * self.kv_heads * self.dim


def limit_microseconds(case: Any) -> float:
    return 1e6 * max(case.flops / FLOPS_PER_SECOND, case.bytes / BYTES_PER_SECOND)
