"""Puts values into a model's parameters: from stored tensors, or at random."""

import functools
import math
from collections.abc import Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from jaxserve.checkpoint.names import Piece, pieces_of, published_names
from jaxserve.checkpoint.safetensors import StoredTensor
from jaxserve.errors import CheckpointError
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.params import parameters, weight_bytes
from jaxserve.sharding.mesh import Layout

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_REMEDY = "Check that config.json and the weights belong together and that the download is whole."


def load_weights(model: Decoder, tensors: Mapping[str, StoredTensor], layout: Layout) -> None:
    """Checks every name and shape, then reads one parameter at a time, so the host never holds more than one."""
    tensors = published_names(model, tensors)
    plan = [(param, list(pieces_of(model, path, param.shape))) for path, param in parameters(model)]
    with ThreadPoolExecutor(8, "jaxserve-read") as threads:
        _check(model, [piece for _, pieces in plan for piece in pieces], tensors, threads)
        with tqdm(
            total=weight_bytes(model), desc="Loading", unit="B", unit_scale=True, leave=False, disable=None
        ) as bar:
            for param, pieces in plan:
                host = np.empty(param.shape, param.dtype)
                for piece in pieces:
                    tensors[piece.name].read_into(piece.view(host), threads)
                param.set_value(jax.device_put(host, layout.sharding(*param.logical_axes)).block_until_ready())
                bar.update(host.nbytes)
                del host


def _check(model: Decoder, pieces: list[Piece], tensors: Mapping[str, StoredTensor], threads: Executor) -> None:
    if missing := [piece.name for piece in pieces if piece.name not in tensors]:
        raise CheckpointError(f"The checkpoint lacks {_listed(missing)}. {_REMEDY}")
    for piece in pieces:
        stored = tensors[piece.name]
        if stored.shape != piece.shape:
            raise CheckpointError(
                f"{piece.name} in {stored.path} has shape {list(stored.shape)}, but config.json implies "
                f"{list(piece.shape)}. {_REMEDY}"
            )
        if stored.dtype.name not in _FLOATS:
            raise CheckpointError(
                f"{piece.name} is stored as {stored.dtype}, which needs scales. Use a float checkpoint."
            )
    unused = {name for name in tensors.keys() - {piece.name for piece in pieces} if not model.ignores(name)}
    head, embedding = (f"{model.tensor_names[module]}.weight" for module in ("head", "embed"))
    if head in unused:
        if not _start_alike(tensors[head], tensors[embedding], threads):
            raise CheckpointError(
                f"config.json ties the head to the embedding, but {head} differs from it. "
                """To use the stored head, pass json_model_override_args='{"tie_word_embeddings": false}'."""
            )
        unused.remove(head)
    if unused:
        raise CheckpointError(f"The model has no place for {_listed(sorted(unused))}. {_REMEDY}")


def _start_alike(a: StoredTensor, b: StoredTensor, threads: Executor) -> bool:
    """Compares the first million values, which is enough to tell a copy from a separately trained matrix."""
    if a.shape != b.shape:
        return False
    starts = np.empty((2, min(math.prod(a.shape), 1 << 20)), np.float32)
    a.read_into(starts[0], threads)
    b.read_into(starts[1], threads)
    return np.array_equal(starts[0], starts[1], equal_nan=True)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")


def randomize_weights(model: nnx.Module, layout: Layout) -> None:
    """Makes random weights on the device, the same each time. Zeros would run faster than real weights do."""
    for index, (_, param) in enumerate(parameters(model)):
        draw = _drawer(param.shape, param.dtype, layout.sharding(*param.logical_axes))
        param.set_value(draw(index, *param.dummy))


@functools.cache
def _drawer(shape: tuple[int, ...], dtype: np.dtype, sharding: jax.sharding.Sharding) -> Any:
    def draw(seed: int, mean: float, std: float) -> jax.Array:
        def block(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return (mean + std * jax.random.uniform(key, shape, jnp.float32, -(3**0.5), 3**0.5)).astype(dtype)

        key = jax.random.key(seed, impl="rbg")  # XLA's own generator, which compiles quickly.
        if len(shape) < 3 or math.prod(shape) < 2**28:
            return block(key, shape)
        # Expert by expert: the random bits of a whole stack would take twice its memory.
        return jax.lax.map(lambda key: block(key, shape[1:]), jax.random.split(key, shape[0]))

    return jax.jit(draw, out_shardings=sharding)
