"""Times tile sizes for the tuned kernels on this GPU. With --write, stores the best in kernels/tuning.json."""

import argparse
import importlib
import itertools
import json
import multiprocessing
import os
import sys
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from benchmarks.common.kernel_cases import (
    AbsorbedCase,
    AttentionCase,
    ExpandedCase,
    ExpertsCase,
    MatmulCase,
    QuantizedCase,
    compile_launches,
    limit_microseconds,
    time_launches,
)
from benchmarks.common.report import print_table
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.tuning import TUNING_FILE, Tuning


class Search(NamedTuple):
    table: str
    up_to: dict[str, int]
    cases: dict[str, Any]
    candidates: list[dict[str, Any]]


def grid(**choices: tuple[Any, ...]) -> list[dict[str, Any]]:
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def attention_searches(dim: int) -> dict[str, Search]:
    uneven = np.random.default_rng(0).integers(100, 2049, 160).tolist()
    decode = {"1x1024": [1024], "64x1024": [1024] * 64, "160 uneven": uneven, "8x16384": [16_384] * 8}
    keys = (32, 64) if dim <= 128 else (16, 32)
    tall = grid(block_m=(64, 128), block_n=(64, 128), warps=(4,), stages=(2, 3, 5))
    tall += grid(block_m=(128,), block_n=(64, 128), warps=(8,), stages=(2, 3, 5))
    if dim > 128:
        tall = [{**tile, "block_n": tile["block_n"] // 2} for tile in tall]
    else:
        tall = grid(kernel=("mosaic",), programs=(132,)) + tall
    return {
        f"gqa-decode-{dim}": Search(
            "paged_attention.decode",
            {"head_bytes": 2 * dim},
            {name: AttentionCase(contexts, dim=dim) for name, contexts in decode.items()},
            grid(block_m=(16,), block_n=keys, warps=(2, 4), stages=(3, 5), programs=(256, 1024)),
        ),
        f"gqa-prefill-{dim}": Search(
            "paged_attention.prefill",
            {"head_bytes": 2 * dim},
            {
                "4x4096": AttentionCase([4096] * 4, new=4096, dim=dim),
                "8x896": AttentionCase([896] * 8, new=896, dim=dim),
            },
            tall,
        ),
    }


def absorbed_cases(heads: int) -> dict[str, AbsorbedCase]:
    contexts = {"1x1024": [1024], "64x1024": [1024] * 64, "64x4096": [4096] * 64}
    return {name: AbsorbedCase(lengths, group=heads) for name, lengths in contexts.items()}


SEARCHES = {name: search for dim in (64, 128, 256) for name, search in attention_searches(dim).items()} | {
    "mla-decode-16": Search(
        "absorbed_attention.decode",
        {"value_bytes": 2, "heads": 32},
        absorbed_cases(16),
        grid(kernel=("mosaic",), programs=(132,))
        + grid(block_m=(16,), block_n=(32, 64), warps=(4,), stages=(3, 5), programs=(264,))
        + grid(block_m=(16,), block_n=(64,), warps=(8,), stages=(5,), programs=(132,)),
    ),
    "mla-decode-128": Search(
        "absorbed_attention.decode",
        {"value_bytes": 2},
        absorbed_cases(128),
        grid(kernel=("mosaic",), programs=(132,))
        + grid(block_m=(64,), block_n=(64,), warps=(8,), stages=(2, 3), programs=(132,)),
    ),
    "mla-prefill": Search(
        "expanded_attention",
        {"value_bytes": 2, "head_dim": 128},
        {"8x896": ExpandedCase([896] * 8, new=896, group=16), "2x4096": ExpandedCase([4096] * 2, new=4096, group=16)},
        grid(block_m=(64,), block_n=(32, 64), warps=(4,), stages=(2, 3))
        + grid(block_m=(128,), block_n=(64, 128), warps=(8,), stages=(2, 3)),
    ),
    "experts-few": Search(
        "experts",
        {"value_bytes": 2, "rows_each": 16},
        {"1 token": ExpertsCase(1), "64 tokens": ExpertsCase(64), "384 rows": MatmulCase(384)},
        grid(block_m=(16,), block_n=(64, 128), block_k=(128, 256), warps=(4,), stages=(3, 4)),
    ),
    "experts-some": Search(
        "experts",
        {"value_bytes": 2, "rows_each": 64},
        {"256 tokens": ExpertsCase(256), "512 tokens": ExpertsCase(512)},
        grid(kernel=("mosaic",), programs=(132,))
        + grid(block_m=(64,), block_n=(128, 256), block_k=(64,), warps=(4,), stages=(3, 4)),
    ),
    "experts-many": Search(
        "experts",
        {"value_bytes": 2},
        {"8192 tokens": ExpertsCase(8192), "24576 rows": MatmulCase(24_576)},
        grid(kernel=("mosaic",), programs=(132,))
        + grid(block_m=(128,), block_n=(128, 256), block_k=(64,), warps=(8,), stages=(3, 4)),
    ),
    "fp8-row": Search(
        "quantized_dense",
        {"value_bytes": 2, "rows_each": 1},
        {"by row": QuantizedCase("fp8", None, 1), "by block": QuantizedCase("fp8", 128, 1)},
        grid(block_m=(1,), block_n=(4, 8), block_k=(1024, 2048), warps=(2, 4), stages=(1, 3)),
    ),
    "4-bit-row": Search(
        "quantized_dense",
        {"value_bytes": 2, "rows_each": 1, "bits": 4},
        {"groups of 128": QuantizedCase("uint4", 128, 1)},
        grid(block_m=(1,), block_n=(8, 16), block_k=(512, 1024), warps=(2, 4), stages=(3, 4)),
    ),
    **{
        f"quantized-{rows}": Search(
            "quantized_dense",
            {"value_bytes": 2, "rows_each": rows},
            {kind: QuantizedCase(kind, 128, rows) for kind in ("fp8", "uint4")},
            grid(block_m=(rows,), block_n=(32, 64), block_k=(128, 256), warps=(2, 4), stages=(3, 4), programs=(1056,)),
        )
        for rows in (8, 16)
    },
    "quantized-experts": Search(
        "experts.quantized",
        {"value_bytes": 2, "rows_each": 16},
        {"64 tokens": ExpertsCase(64, "fp8")},
        grid(block_m=(16,), block_n=(64, 128), block_k=(128,), warps=(2, 4), stages=(3, 4), unroll=(1, 2)),
    ),
}


def candidate_ops(search: Search, tile: dict[str, Any]) -> Ops:
    return Ops((search.table.split(".")[0],), Tuning.for_device(jax.devices()[0]).with_tile(search.table, **tile))


def compile_candidate(search: Search, tile: dict[str, Any]) -> list[Any]:
    """Runs in a worker process."""
    return [serialize(compile_launches(case, candidate_ops(search, tile))) for case in search.cases.values()]


def time_candidate(search: Search, tile: dict[str, Any], job: Future[list[Any]]) -> list[float]:
    try:
        return [
            time_launches(deserialize_and_load(*stored), case, candidate_ops(search, tile))
            for stored, case in zip(job.result(), search.cases.values(), strict=True)
        ]
    except Exception as error:  # Mostly a tile that needs more shared memory than there is.
        print(f"{search.table} {tile} failed: {str(error)[:300]}", file=sys.stderr)
        return [np.inf] * len(search.cases)


def ranked(search: Search, times: np.ndarray) -> list[dict[str, Any]]:
    """Prints the times; returns the candidates, best first. Each case counts relative to its own best."""
    order = np.argsort((times / times.min(0)).sum(1))
    rows = [[" ".join(map(str, search.candidates[index].values())), *times[index]] for index in order]
    print_table(
        [" ".join(search.candidates[-1]), *search.cases],
        [["limit, µs", *map(limit_microseconds, search.cases.values())], *rows],
    )
    return [search.candidates[index] for index in order]


def store(architecture: str, search: Search, candidates: list[dict[str, Any]]) -> None:
    """Keeps the best candidate and, behind a Mosaic one, the best Triton one for the shapes that it declines."""
    best = candidates[: 1 + next(index for index, tile in enumerate(candidates) if "kernel" not in tile)]
    entries = [{"up_to": search.up_to, **tile} for tile in best[:1] + best[1:][-1:]]
    devices = json.loads(TUNING_FILE.read_text())
    table = devices.setdefault(architecture, {}).setdefault(search.table, [])
    places = [index for index, entry in enumerate(table) if entry["up_to"] == search.up_to]
    table[:] = [entry for entry in table if entry["up_to"] != search.up_to]
    if places:
        table[places[0] : places[0]] = entries
    else:
        table[:] = sorted(table + entries, key=lambda entry: [*entry["up_to"].values(), np.inf])

    def block(items: list[str], depth: int, brackets: str) -> str:
        return (
            brackets[0]
            + "\n"
            + ",\n".join("  " * depth + item for item in items)
            + "\n"
            + "  " * (depth - 1)
            + brackets[1]
        )

    def tables_text(tables: dict[str, list[Any]]) -> str:  # One entry a line.
        return block(
            [f'"{name}": {block(list(map(json.dumps, rows)), 3, "[]")}' for name, rows in tables.items()], 2, "{}"
        )

    TUNING_FILE.write_text(
        block([f'"{kind}": {tables_text(tables)}' for kind, tables in devices.items()], 1, "{}") + "\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--workers", type=int, default=4, help="Processes that compile side by side.")
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    importlib.import_module("jaxserve.kernels.tuned")  # A stored Mosaic kernel needs the runtime that this sets up.
    searches = {name: SEARCHES[name] for name in arguments.only}
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as workers:
        jobs = {
            name: [(tile, workers.submit(compile_candidate, search, tile)) for tile in search.candidates]
            for name, search in searches.items()
        }
    # Nothing is timed until the workers have ended: they would take the processor from the launches.
    for name, search in searches.items():
        print(f"\n{name}")
        best = ranked(search, np.array([time_candidate(search, *job) for job in jobs[name]]))
        if arguments.write:
            store(Tuning.for_device(jax.devices()[0]).architecture, search, best)


if __name__ == "__main__":
    main()
