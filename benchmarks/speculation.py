"""What speculation costs beside plain steps, with random weights; or NGRAM on a real model that copies.

A random draft is useless, so the engine's own choice shows what such a draft costs.
"""

import argparse
import functools
import statistics
import time
from typing import Any
from unittest import mock

import numpy as np

import jaxserve
from benchmarks.common import runners
from benchmarks.common.report import print_table
from benchmarks.common.shapes import SHAPES, config_folder, dflash_for, eagle3_for
from benchmarks.engine import in_own_process, steady
from jaxserve.engine.scheduling.depths import DepthChooser

PASSAGE = (
    "The harbour froze early that winter, so the fishing boats stayed in until the second week of March. The crews "
    "mended nets in the old customs house, where the stove was never allowed to go out, and the children skated from "
    "one pier to the other on their way to school. When the ice broke at last, it did so in a single night."
)


def step_milliseconds(shape: str, algorithm: str | None, batches: list[int], steps: int) -> list[list[float]]:
    """As for `decode` in the engine's benchmark, but over the steps that the engine took.

    For each batch: with the depth that the engine chooses and, if it has a draft, with the deepest that fits.
    """
    config, random = SHAPES[shape], np.random.default_rng(0)
    options: dict[str, Any] = {"speculative_algorithm": algorithm}
    with config_folder(dflash_for(config) if algorithm == "DFLASH" else eagle3_for(config)) as folder:
        if algorithm in ("EAGLE3", "DFLASH"):
            options["speculative_draft_model_path"] = folder
        engine = runners.dummy_engine(config | {"num_nextn_predict_layers": int(algorithm == "NEXTN")}, **options)

    def seconds_and_steps(batch: int, count: int) -> np.ndarray:
        prompts = random.integers(0, config["vocab_size"], (batch, steps * 7 // 2)).tolist()
        before = np.array([time.perf_counter(), engine.get_server_info()["steps"]])
        runners.engine_generate(engine)(prompts, [count] * batch)
        return np.array([time.perf_counter(), engine.get_server_info()["steps"]]) - before

    def measure(batch: int) -> float:
        return 1e3 * np.divide(*(seconds_and_steps(batch, steps + 1) - seconds_and_steps(batch, 1)))

    def deepest(batch: int) -> float:
        with mock.patch.object(DepthChooser, "choose", lambda _, __, depths, share: max(depths, default=0)):
            return steady(engine, lambda: measure(batch), 3)

    with engine:
        chosen = [steady(engine, functools.partial(measure, batch), 3) for batch in batches]
        return [chosen, list(map(deepest, batches)) if algorithm else []]


def copying(model: str, algorithm: str | None) -> list[Any]:
    messages = [{"role": "user", "content": f"Repeat this text exactly:\n\n{PASSAGE}"}]
    with jaxserve.Engine(model, speculative_algorithm=algorithm) as engine:
        results = [engine.chat(messages, {"temperature": 0, "max_new_tokens": 80}) for _ in range(5)][2:]
    meta = results[0]["meta_info"]
    seconds = statistics.median(result["meta_info"]["e2e_latency"] for result in results)
    copied = PASSAGE in results[0]["text"]
    return [algorithm or "plain", meta["completion_tokens"] / seconds, meta.get("spec_accept_length"), str(copied)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=("EAGLE3", "DFLASH", "NEXTN", "NGRAM"), default="EAGLE3")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--copy", metavar="MODEL", help="Has this model repeat a passage, with and without NGRAM.")
    arguments = parser.parse_args()
    if arguments.copy:
        rows = [in_own_process(copying, arguments.copy, algorithm) for algorithm in (None, "NGRAM")]
        print_table(["Drafts", "Tokens a second", "Tokens a round", "Copied it whole"], rows)
        return
    (plain, _), (chosen, deepest) = (
        in_own_process(step_milliseconds, arguments.shape, algorithm, arguments.batch, arguments.steps)
        for algorithm in (None, arguments.algorithm)
    )
    rows = [
        [str(batch), step, own / step, whole, whole / step]
        for batch, step, own, whole in zip(arguments.batch, plain, chosen, deepest, strict=True)
    ]
    print_table(["Batch", "Plain step, ms", "As the engine chooses, ratio", "Deepest round, ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
