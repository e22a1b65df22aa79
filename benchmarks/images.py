"""Generating from an image at Gemma 3's shapes, with random weights."""

import argparse
import statistics
import time

import numpy as np
import PIL.Image

from benchmarks.common.report import print_table
from benchmarks.common.runners import dummy_engine
from benchmarks.common.shapes import SHAPES

_TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", action="store_true", help="A tiny model, for a dry run.")
    config = SHAPES["gemma-3-4b"]
    if parser.parse_args().shrink:
        config = config | {name: config[name] | _TINY for name in ("text_config", "vision_config")}
    random = np.random.default_rng(0)
    with dummy_engine(config) as engine:

        def milliseconds(image: PIL.Image.Image, count: int) -> float:
            ids = [*random.integers(0, 1000, 16), engine.model.vision.tokens.start, *random.integers(0, 1000, 16)]
            started = time.perf_counter()
            result = engine.generate(None, {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}, ids, image)
            if len(result["output_ids"]) != count:
                raise RuntimeError(f"The request ended early: {result['meta_info']['finish_reason']}")
            return 1e3 * (time.perf_counter() - started)

        def run() -> tuple[float, ...]:
            image = PIL.Image.fromarray(random.integers(0, 256, (896, 896, 3), np.uint8))
            new, again = milliseconds(image, 1), milliseconds(image, 1)
            return new, again, (milliseconds(image, 129) - again) / 128

        runs = [run() for _ in range(4)][1:]  # The first compiles.
        info = engine.get_server_info()
    print(f"{info['device_kind']}, {info['dtype']}, kernels {info['kernels']}")
    print(f"The cache holds {info['max_total_tokens']:,} tokens, and a request up to {info['context_length']:,}.")
    names = ("First token, new image", "First token, image seen before", "Decode step, batch 1")
    print_table(["Workload", "ms"], list(zip(names, map(statistics.median, zip(*runs, strict=True)), strict=True)))


if __name__ == "__main__":
    main()
