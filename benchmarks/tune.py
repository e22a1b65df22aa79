"""Times tile sizes for the tuned kernels on this GPU. With --write, stores the best in kernels/tuning.json."""

import argparse
import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.compat import allow_older_triton
from benchmarks.kernel_cases import AttentionCase, limit_microseconds, microseconds, repeated
from benchmarks.report import print_table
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


SEARCHES = {name: search for dim in (64, 128, 256) for name, search in attention_searches(dim).items()}


def run_search(search: Search, base: Tuning) -> dict[str, Any]:
    """The candidate with the least total time, each case counted relative to its own best."""
    op = search.table.split(".")[0]
    times = np.full((len(search.candidates), len(search.cases)), np.inf)
    for column, case in enumerate(search.cases.values()):
        arguments = case.arguments()

        def build(tile: dict[str, Any], case: Any = case, arguments: Any = arguments) -> Any:
            try:
                launch_all = repeated(case.call(Ops((op,), base.with_tile(search.table, **tile))), *arguments)
                jax.block_until_ready(launch_all())
                return launch_all
            except Exception as error:  # Mostly a tile that needs more shared memory than there is.
                print(f"{tile} failed: {str(error)[:200]}", file=sys.stderr)
                return None

        with ThreadPoolExecutor(8) as threads:
            built = list(threads.map(build, search.candidates))
        times[:, column] = [microseconds(program, jax.block_until_ready) if program else np.inf for program in built]
    order = np.argsort((times / times.min(0)).sum(1))
    rows = [[" ".join(map(str, search.candidates[index].values())), *times[index]] for index in order]
    print_table(
        [" ".join(search.candidates[0]), *search.cases],
        [["limit, µs", *map(limit_microseconds, search.cases.values())], *rows],
    )
    return search.candidates[order[0]]


def store(device_kind: str, search: Search, best: dict[str, Any]) -> None:
    devices = json.loads(TUNING_FILE.read_text())
    table = devices.setdefault(device_kind, {}).setdefault(search.table, [])
    table[:] = [entry for entry in table if entry["up_to"] != search.up_to] + [{"up_to": search.up_to, **best}]
    table.sort(key=lambda entry: list(entry["up_to"].values()))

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
    arguments = parser.parse_args()
    allow_older_triton()
    device_kind = jax.devices()[0].device_kind
    for name in arguments.only:
        print(f"\n{name} on {device_kind}", flush=True)
        best = run_search(SEARCHES[name], Tuning.for_device(device_kind))
        if arguments.write:
            store(device_kind, SEARCHES[name], best)


if __name__ == "__main__":
    main()
