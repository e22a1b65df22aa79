"""How long safetensors in the page cache take to load, with and without the hash that an engine takes of them.

It writes them first, at a named shape.
"""

import argparse
import functools
import gc
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common.shapes import SHAPES, config_folder
from jaxserve.checkpoint.export.safetensors_writer import write_safetensors
from jaxserve.checkpoint.io.lazy import LazyTensor
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.checkpoint.mapping.names import pieces_of
from jaxserve.models.layers.params import parameters, weight_bytes
from jaxserve.models.splitting import Splitter
from jaxserve.sharding.hosts import Hosts
from jaxserve.sharding.mesh import Layout, Sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--quantization")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    model = Splitter(SHAPES[arguments.shape], jnp.bfloat16).whole
    values = np.random.default_rng(0).normal(0, 0.02, 1_000_000).astype(jnp.bfloat16)

    def windows(shape: tuple[int, ...]) -> np.ndarray:
        """Each row starts one value later than the last, so making a tensor costs nothing."""
        return np.ndarray(shape, values.dtype, values, strides=(values.itemsize,) * len(shape))

    tensors = {
        piece.name: LazyTensor(Path(), values.dtype, piece.shape, functools.partial(windows, piece.shape))
        for path, param in parameters(model)
        for piece in pieces_of(model, path, param.shape)
    }
    with config_folder(SHAPES[arguments.shape]) as folder:
        write_safetensors(Path(folder), tensors, lambda _: None)
        times: dict[bool, list[float]] = {False: [], True: []}
        for _ in range(arguments.runs):
            for hashed in times:
                times[hashed].append(seconds_to_load(folder, arguments.quantization, hashed))
                print(f"{times[hashed][-1]:.2f} s{', hashed' * hashed}", flush=True)
    plain, with_hash = map(statistics.median, times.values())
    print(
        f"{weight_bytes(model) / 1e9:.1f} GB on {jax.devices()[0].device_kind}: {plain:.2f} s; {with_hash:.2f} s hashed"
    )


def seconds_to_load(folder: str, quantization: str | None, hashed: bool) -> float:
    gc.collect()
    started = time.perf_counter()
    checkpoint, layout = Checkpoint(folder, quantization=quantization), Layout.of(Sizes(), jax.devices()[:1])
    model = checkpoint.splitter("bfloat16", on_cpu=False).build(Sizes())
    checkpoint.load(model, layout, identify=Hosts() if hashed else None)
    jax.block_until_ready(model)
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
