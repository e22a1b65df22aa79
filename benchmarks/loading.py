"""How long `load_model` takes for safetensors that are in the page cache. It writes them first, at a named shape."""

import argparse
import functools
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxserve
from benchmarks.shapes import SHAPES, config_folder
from jaxserve.checkpoint.derived import Derived
from jaxserve.checkpoint.export import write_safetensors
from jaxserve.checkpoint.names import pieces_of
from jaxserve.models.layers.params import parameters, weight_bytes
from jaxserve.models.splitting import Splitter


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
        piece.name: Derived(Path(), values.dtype, piece.shape, functools.partial(windows, piece.shape))
        for path, param in parameters(model)
        for piece in pieces_of(model, path, param.shape)
    }
    with config_folder(SHAPES[arguments.shape]) as folder:
        write_safetensors(Path(folder), tensors, lambda _: None)
        times = []
        for _ in range(arguments.runs):
            started = time.perf_counter()
            jax.block_until_ready(jaxserve.load_model(folder, "bfloat16", quantization=arguments.quantization))
            times.append(time.perf_counter() - started)
            print(f"{times[-1]:.1f} s", flush=True)
    print(f"{weight_bytes(model) / 1e9:.1f} GB in {statistics.median(times):.1f} s on {jax.devices()[0].device_kind}")


if __name__ == "__main__":
    main()
