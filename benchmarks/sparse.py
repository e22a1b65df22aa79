"""A decode step of DeepSeek V3.2's sparse attention beside V3's dense one, on caches that are filled at random."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxserve
from benchmarks.common.kernel_cases import PAGE_SIZE, random_array
from benchmarks.common.report import print_table
from benchmarks.common.shapes import SHAPES, config_folder
from jaxserve.kernels.ops import choose_ops
from jaxserve.kernels.paged import PagedBatch
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import PagedView
from jaxserve.sharding.mesh import Layout, Sizes

_STEPS = 50
_DENSE_MLPS = {"first_k_dense_replace": 3}
"""As the published models' first three layers have."""


def attention_alone(model: Any, x: jax.Array, ctx: Context, caches: list[Any]) -> tuple[jax.Array, list[Any]]:
    """With its projections and its indexer."""
    pools = []
    for layer, cache in zip(model.layers, caches, strict=True):
        output = layer.attention(layer.attention_norm(x), ctx, cache)
        x = x + output.result
        pools.append(output.cache)
    return x, pools


def whole_layers(model: Any, x: jax.Array, ctx: Context, caches: list[Any]) -> tuple[jax.Array, list[Any]]:
    return model(x, ctx, caches)[:2]


def stepper(model: Any, part: Callable[..., Any], requests: int, length: int) -> Callable[[int], object]:
    """A function that takes so many steps, and waits for them."""
    device, pages = jax.devices()[0], length // PAGE_SIZE
    ops, layout = choose_ops(model.kernel_needs, device), Layout.of(Sizes(), [device])
    table = 1 + np.random.default_rng(0).permutation(requests * pages).reshape(requests, pages)
    lengths = np.full(requests, length)
    columns = (np.ones(requests), lengths, np.arange(requests), table, (table[:, -1] + 1) * PAGE_SIZE - 1)
    batch = PagedBatch(*(jnp.asarray(column, jnp.int32)[None] for column in columns))
    x = random_array(1, requests, model.config.hidden_size).astype(model.dtype)
    shapes = jax.tree.map(lambda spec: np.array((table.size + 1, PAGE_SIZE, *spec.shape)), model.cache_specs)
    pools = jax.tree.map(lambda shape: random_array(*shape.tolist()).astype(model.dtype), shapes)

    def step(pools: Any, model: Any, x: jax.Array, batch: PagedBatch) -> Any:
        ctx = Context(batch.lengths - 1, batch.lengths, batch.counts > 0, ops=ops, layout=layout)
        return part(model, x, ctx, jax.tree.map(lambda pool: PagedView(pool, batch), pools))

    compiled = jax.jit(step, donate_argnums=0).lower(pools, model, x, batch).compile(ops.compiler_options(requests))

    def run(steps: int) -> object:
        nonlocal pools
        for _ in range(steps):
            result, pools = compiled(pools, model, x, batch)
        return result.block_until_ready()

    return run


def milliseconds(run: Callable[[int], object], steps: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        run(steps)
        return 1e3 * (time.perf_counter() - started) / steps

    return statistics.median([once() for _ in range(4)][1:])


def load(config: dict[str, Any]) -> Any:
    with config_folder(config | _DENSE_MLPS) as folder:
        return jaxserve.load_model(folder, load_format="dummy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--pages", type=int, default=1024, help=f"Of each request's context, of {PAGE_SIZE} tokens.")
    arguments = parser.parse_args()
    models, rows = [load(SHAPES[f"deepseek-{version}-3-layers"]) for version in ("v3", "v3.2")], []
    for name, part in (("Attention", attention_alone), ("With dense MLPs", whole_layers)):
        runs = (stepper(model, part, arguments.batch, arguments.pages * PAGE_SIZE) for model in models)
        dense, sparse = (milliseconds(run, _STEPS) for run in runs)
        rows.append([name, dense, sparse, dense / sparse])
    print_table(["Three layers", "V3, ms", "V3.2, ms", "Speed ratio"], rows)


if __name__ == "__main__":
    main()
