"""One prompt, sent many times among random traffic: how many different results it gets, and whether training agrees.

`python -m benchmarks.engine --options '{"enable_deterministic_inference": true}'` times the mode.
"""

import argparse
from typing import Any

import numpy as np

import jaxserve
from benchmarks.common.report import print_table
from benchmarks.common.runners import dummy_engine
from benchmarks.common.shapes import SHAPES
from benchmarks.engine import in_own_process

_COPIES = 4


def repeated(engine: Any, times: int, length: int) -> list[str]:
    """Distinct ids, distinct logprobs, and the logprobs of the first result that `token_logprobs` does not repeat."""
    random, vocab_size = np.random.default_rng(0), engine.model.config.vocab_size
    prompt = random.integers(0, vocab_size, length).tolist()
    drawn = {"temperature": 1, "top_p": 0.95, "seed": 0, "max_new_tokens": length // 8, "ignore_eos": True}
    seen: list[tuple[tuple[int, ...], tuple[float, ...]]] = []
    while len(seen) < times:
        if random.random() < 0.5:
            engine.flush_cache()
        lengths = random.integers(1, 2 * length, random.choice([0, 3, 20, 100]))
        others = [random.integers(0, vocab_size, each).tolist() for each in lengths]
        calls = [(ids, drawn | {"max_new_tokens": len(ids) // 8 + 1}) for ids in others] + [(prompt, drawn)] * _COPIES
        calls = [calls[index] for index in random.permutation(len(calls))]
        results = engine.generate(None, [each for _, each in calls], [ids for ids, _ in calls], return_logprob=True)
        for result in (result for (ids, _), result in zip(calls, results, strict=True) if ids is prompt):
            logprobs, ids, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
            seen.append((ids, logprobs))
    (ids, logprobs), mode = seen[0], engine.get_server_info()["enable_deterministic_inference"]
    engine.release_memory_occupation()
    trained = jaxserve.token_logprobs(engine.model, [[*prompt, *ids]], deterministic=mode)[0, length - 1 :]
    differing = np.count_nonzero(np.asarray(trained) != np.array(logprobs, np.float32))
    return [*(str(len(set(column[:times]))) for column in zip(*seen, strict=True)), f"{differing} of {len(ids)}"]


def measure(arguments: argparse.Namespace, deterministic: bool) -> list[str]:
    with dummy_engine(SHAPES[arguments.shape], enable_deterministic_inference=deterministic) as engine:
        row = ["deterministic" if deterministic else "default", *repeated(engine, arguments.times, arguments.length)]
        print("{device_kind}, {dtype}:".format(**engine.get_server_info()), *row, flush=True)
        return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--times", type=int, default=100, help="How often the prompt is sent.")
    parser.add_argument("--length", type=int, default=512, help="Its tokens. It gets an eighth as many in answer.")
    arguments = parser.parse_args()
    rows = [in_own_process(measure, arguments, deterministic) for deterministic in (True, False)]
    print_table(["Mode", "Distinct outputs", "Distinct logprobs", "Logprobs that training changes"], rows)


if __name__ == "__main__":
    main()
