"""Spreads a job over a Ray cluster: each worker loads the model once, and runs shard after shard."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jaxserve
from jaxserve.api import checks
from jaxserve.api.options import EngineOptions
from jaxserve.errors import JaxserveError
from jaxserve.jobs.runner import Summary, run_job


def run_on_ray(
    input_path: str | os.PathLike[str],
    output_folder: str | os.PathLike[str],
    engine_options: dict[str, Any],
    *,
    workers: int,
    shards: int,
    gpus_per_worker: float = 1,
    retry_failed: bool = False,
) -> list[Summary]:
    """Runs or resumes the job, and returns each shard's summary. Every worker must see both paths.

    Ray restarts a worker that dies, which then resumes its shard. `workers` may differ between runs; `shards` may not.
    """
    try:
        import ray.data
    except ImportError:
        raise JaxserveError("run_on_ray needs Ray Data. Install the extra jaxserve[ray].") from None
    checks.integer("workers", workers, 1, checks.integer("shards", shards, 1))
    EngineOptions.parse(engine_options)
    source, folder = Path(input_path).absolute(), Path(output_folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)

    class Worker:
        def __init__(self) -> None:
            self._engine = jaxserve.Engine(**engine_options)

        def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
            index = int(row["id"])
            output = folder / f"shard-{index:05}.jsonl"  # Not named for the count, so that another count is refused.
            summary = run_job(self._engine, source, output, shard=(index, shards), retry_failed=retry_failed)
            return {"shard": index, **dataclasses.asdict(summary)}

    pool = ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1)
    dataset = ray.data.range(shards, override_num_blocks=shards).map(Worker, compute=pool, num_gpus=gpus_per_worker)
    by_shard = {row.pop("shard"): row for row in map(dict, dataset.take_all())}
    return [Summary(**by_shard[index]) for index in range(shards)]
