"""Problems for the tuned kernels, and one way to time them: many launches back to back, on data larger than L2."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common.limits import BYTES_PER_SECOND, FLOPS_PER_SECOND
from jaxserve.checkpoint.mapping.weights import random_values
from jaxserve.kernels.attention.causal import Partial
from jaxserve.kernels.delta import DeltaWeights
from jaxserve.kernels.experts import SILU, sort_pairs
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.quantized import Quantized
from jaxserve.kernels.states import MOST_SAVES, StateBatch
from jaxserve.kernels.weight_formats import FORMATS
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.params import parameters

LAUNCHES, ROUNDS = 16, 8
PAGE_SIZE = 64


def microseconds(launch_all: Callable[[], object], wait: Callable[[Any], object]) -> float:
    """The median time of one launch. `launch_all` queues `LAUNCHES` of them.

    It is a long run's time less a short one's, which leaves out the wait for the first launch and for the last result.
    """

    def seconds(rounds: int) -> float:
        started = time.perf_counter()
        for _ in range(rounds):
            last = launch_all()
        wait(last)
        return time.perf_counter() - started

    seconds(2)
    return statistics.median((seconds(2 + ROUNDS) - seconds(2)) / (ROUNDS * LAUNCHES) * 1e6 for _ in range(5))


def random_array(*shape: int, std: float = 1.0) -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape), impl="rbg"), shape, jnp.bfloat16) * std


def launch_arguments(case: Any, ops: Ops) -> tuple[Any, ...]:
    """Each launch gets its own first argument, so that XLA cannot merge the calls."""
    first, *rest = case.arguments(ops)
    return first if isinstance(first, list) else [first.copy() for _ in range(LAUNCHES)], *rest


def compile_launches(case: Any, ops: Ops) -> jax.stages.Compiled:
    """`LAUNCHES` calls in one program, which shares their planning as the layers of a step do. Needs no data."""
    types = jax.eval_shape(lambda: launch_arguments(case, ops))
    options = ops.compiler_options(getattr(case, "rows", 1))
    call = jax.jit(functools.partial(case.call, ops))  # Lowered once, not once a launch.
    donated = (0,) * isinstance(case, DeltaCase)
    launches = jax.jit(lambda firsts, *rest: [call(first, *rest) for first in firsts], donate_argnums=donated)
    return launches.lower(*types).compile(options)


def time_launches(program: jax.stages.Compiled, case: Any, ops: Ops) -> float:
    firsts, *rest = launch_arguments(case, ops)

    def launch_all() -> Any:
        """Recurrent states are updated in place, as in a step."""
        results = program(firsts, *rest)
        if isinstance(case, DeltaCase):
            firsts[:] = [pools for pools, _ in results]
        return results

    return microseconds(launch_all, jax.block_until_ready)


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
        table = np.pad(self.page_table(), ((0, 0), (0, 512 - self.page_table().shape[1])))  # One width, so one kernel.
        arrays = (np.full(rows, self.new), self.contexts, np.arange(rows), table, np.zeros(rows * self.new))
        return PagedBatch(*(jnp.asarray(array, jnp.int32) for array in arrays))

    def arguments(self, ops: Ops) -> tuple[Any, ...]:
        q = random_array(len(self.contexts) * self.new, self.kv_heads, self.group, self.dim)
        return q, random_array(self.page_table().size, PAGE_SIZE, self.kv_heads, 2, self.dim), self.batch()

    def call(self, ops: Ops, *arguments: Any) -> jax.Array:
        return ops["paged_attention"](*arguments, scale=self.dim**-0.5)

    @property
    def pairs(self) -> float:
        return sum(self.new * (context - (self.new - 1) / 2) for context in self.contexts)

    @property
    def flops(self) -> float:
        return 4 * self.pairs * self.kv_heads * self.group * self.dim

    @property
    def bytes(self) -> float:
        return 4 * sum(self.contexts) * self.kv_heads * self.dim


@dataclass(frozen=True)
class AbsorbedCase(AttentionCase):
    """MLA at its published sizes, with `group` heads."""

    def arguments(self, ops: Ops) -> tuple[Any, ...]:
        queries = (random_array(len(self.contexts) * self.new, self.group, dim) for dim in (512, 64))
        return *queries, random_array(self.page_table().size, PAGE_SIZE, 576), self.batch()

    def call(self, ops: Ops, *arguments: Any) -> jax.Array:
        return ops["absorbed_attention"](*arguments, scale=192**-0.5).out

    @property
    def flops(self) -> float:
        return 2 * self.pairs * self.group * (576 + 512)

    @property
    def bytes(self) -> float:
        return 2 * sum(self.contexts) * 576


@dataclass(frozen=True)
class ExpandedCase(AttentionCase):
    """MLA's prefill with `group` heads and no prefix."""

    def arguments(self, ops: Ops) -> tuple[Any, ...]:
        tokens = sum(self.contexts)
        prefix = Partial(jnp.zeros((tokens, self.group, 128), jnp.bfloat16), jnp.full((tokens, self.group), -1e30))
        return (
            *(random_array(tokens, self.group, dim) for dim in (128, 64, 256)),
            random_array(tokens, 64),
            prefix,
            self.batch(),
        )

    def call(self, ops: Ops, *arguments: Any) -> jax.Array:
        return ops["expanded_attention"](*arguments, scale=192**-0.5)

    @property
    def flops(self) -> float:
        return 2 * self.pairs * self.group * (192 + 128)

    @property
    def bytes(self) -> float:
        return 2 * sum(self.contexts) * self.group * 704


@dataclass(frozen=True)
class MatmulCase:
    """Sorted rows, spread at random over the experts, times each one's matrix."""

    rows: int
    experts: int = 64
    inputs: int = 2048
    outputs: int = 2816

    def chosen(self) -> np.ndarray:
        return np.random.default_rng(0).integers(0, self.experts, (self.rows, 1), np.int32)

    def kernel(self, ops: Ops) -> tuple[int, Callable[..., jax.Array]]:
        from jaxserve.kernels.tuned import choose_matmul

        weights: Any = jax.ShapeDtypeStruct((self.experts, self.outputs, self.inputs), jnp.bfloat16)
        return choose_matmul(weights, self.rows, [weights], ops.tuning)

    def arguments(self, ops: Ops) -> tuple[Any, ...]:
        groups = jax.jit(sort_pairs, static_argnums=(1, 2))(self.chosen(), self.experts, self.kernel(ops)[0])
        weights = random_array(self.experts, self.outputs, self.inputs, std=0.02)
        return random_array(len(groups.rows), self.inputs), weights, groups

    def call(self, ops: Ops, *arguments: Any) -> jax.Array:
        return self.kernel(ops)[1](*arguments, gather=False)

    @property
    def flops(self) -> float:
        return 2 * self.rows * self.inputs * self.outputs

    @property
    def bytes(self) -> float:
        return 2 * (
            len(np.unique(self.chosen())) * self.inputs * self.outputs + self.rows * (self.inputs + self.outputs)
        )


@dataclass(frozen=True)
class GatedCase:
    """The first product of Llama-3.1-8B's MLP, with its SiLU."""

    rows: int
    inputs: int = 4096
    width: int = 14_336

    def arguments(self, ops: Ops) -> tuple[Any, ...]:
        return random_array(1, self.rows, self.inputs), random_array(2, self.width, self.inputs, std=0.02)

    def call(self, ops: Ops, *arguments: Any) -> jax.Array:
        return ops["dense"](*arguments, gate=SILU)

    @property
    def flops(self) -> float:
        return 4 * self.rows * self.inputs * self.width

    @property
    def bytes(self) -> float:
        return 2 * (2 * self.width * self.inputs + self.rows * (self.inputs + self.width))


@dataclass(frozen=True)
class ExpertsCase:
    """The whole op: sorting, both matmuls and the sum. The default sizes are DeepSeek-V2-Lite's."""

    tokens: int
    kind: str | None = None
    """Quantizes the weights."""
    routed: int = 64
    choices: int = 6
    shared: int = 2
    hidden: int = 2048
    width: int = 1408

    def chosen(self) -> np.ndarray:
        routed = np.random.default_rng(0).random((self.tokens, self.routed)).argsort()[:, : self.choices]
        shared = np.tile(self.routed + np.arange(self.shared), (self.tokens, 1))
        return np.hstack((routed, shared)).astype(np.int32)

    def arguments(self, ops: Ops) -> tuple[Any, ...]:
        # Each launch has other experts, or those of a single token would stay in L2.
        count, group = self.routed + self.shared, 32 if self.kind == "mxfp4" else 128
        chosen = [jnp.asarray((self.chosen() + 9 * launch) % count) for launch in range(LAUNCHES)]
        weights = (
            random_array(*shape, std=0.02) if self.kind is None else random_quantized(self.kind, group, *shape)
            for shape in ((count, 2, self.width, self.hidden), (count, self.hidden, self.width))
        )
        return chosen, random_array(self.tokens, self.hidden), *weights

    def call(self, ops: Ops, chosen: jax.Array, *arrays: jax.Array) -> jax.Array:
        return ops["experts"](*arrays, chosen, jnp.ones(chosen.shape))

    @property
    def flops(self) -> float:
        return 2 * self.chosen().size * 3 * self.hidden * self.width

    @property
    def bytes(self) -> float:
        value_bytes = {None: 2, "fp8": 1 + 4 / 128, "uint4": 0.5 + 3 / 128, "mxfp4": 0.5 + 1 / 32}[self.kind]
        return value_bytes * len(np.unique(self.chosen())) * 3 * self.hidden * self.width


@dataclass(frozen=True)
class DeltaCase:
    """Qwen3.5-27B's gated delta net, with its convolution: `requests` of `new` tokens each."""

    requests: int
    new: int = 1

    def arguments(self, ops: Ops) -> tuple[Any, ...]:
        rates, slots = random_array(16, 3).astype(jnp.float32), jnp.arange(1, self.requests + 1)
        counts, unused = jnp.full(self.requests, self.new), jnp.zeros((self.requests, MOST_SAVES), jnp.int32)
        batch = StateBatch(
            counts, slots, 0 * slots, jnp.column_stack((counts, unused)), jnp.column_stack((slots, unused))
        )
        pools = (
            random_array(self.requests + 1, 16, 3, 128, 128).astype(jnp.float32),
            random_array(self.requests + 1, 3, 16, 646),
        )
        weights = DeltaWeights(random_array(16, 640, 4, std=0.5), rates, rates)
        return (
            [jax.tree.map(jnp.copy, pools) for _ in range(LAUNCHES)],
            [random_array(self.requests * self.new, 16, width) for width in (640, 6)],
            weights,
            batch,
        )

    def call(self, ops: Ops, pools: Any, inputs: Any, weights: DeltaWeights, batch: StateBatch) -> Any:
        result, *updated = ops["delta_net"](*inputs, weights, *pools, batch)
        return tuple(updated), result

    @property
    def flops(self) -> float:
        return 6 * self.requests * self.new * 48 * 128 * 128

    @property
    def bytes(self) -> float:
        return self.requests * (8 * 48 * 128 * 128 + 2 * self.new * 16 * (646 + 384))


def random_quantized(kind: str, group: int | None, *shape: int, seed: int = 0) -> Quantized:
    """Without `group`, a scale for each row."""
    linear = Linear({"_inputs": shape[-1]}, {f"_{axis}": size for axis, size in enumerate(shape[:-1])}, jnp.bfloat16)
    linear.store_as(FORMATS[kind], group or shape[-1])
    for number, ((name,), param) in enumerate(parameters(linear)):
        dtype = FORMATS[kind].value_dtype if name == "weight" else param.dtype
        param.set_value(random_values(param.shape, dtype, 8 * seed + number, *param.dummy).view(param.dtype))
    return linear.matrix


LLAMA_LAYER = ((6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336))


@dataclass(frozen=True)
class QuantizedCase:
    """Dense products with quantized matrices, by default the four of a Llama-3.1-8B layer."""

    kind: str
    group: int | None
    rows: int
    shapes: tuple[tuple[int, int], ...] = LLAMA_LAYER

    def weights(self, seed: int = 0) -> list[Quantized]:
        return [random_quantized(self.kind, self.group, *shape, seed=seed) for shape in self.shapes]

    def arguments(self, ops: Ops) -> tuple[Any, ...]:
        """Each launch has inputs of its own too, or XLA would join the products."""
        return ([(self.inputs(), self.weights(launch)) for launch in range(LAUNCHES)],)

    def inputs(self) -> list[jax.Array]:
        return [random_array(1, self.rows, k) for _, k in self.shapes]

    def call(self, ops: Ops, operands: tuple[list[jax.Array], list[Quantized]]) -> list[jax.Array]:
        return list(map(ops["quantized_dense"], *operands))

    @property
    def flops(self) -> float:
        return 2 * self.rows * sum(n * k for n, k in self.shapes)

    @property
    def bytes(self) -> float:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(jax.eval_shape(self.weights)))


def limit_microseconds(case: Any) -> float:
    return 1e6 * max(case.flops / FLOPS_PER_SECOND, case.bytes / BYTES_PER_SECOND)
