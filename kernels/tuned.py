"""The tuned version of each op: it looks up a tile for the problem's size, and runs the kernel that the tile names.

An entry with `"kernel": "mosaic"` is passed over where that kernel declines; all others run Triton, or with
`library` cuBLAS. Each function takes the arguments of its reference, and a `Tuning`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxserve.kernels import quantized, store
from jaxserve.kernels.attention import Partial
from jaxserve.kernels.bidirectional import cudnn_accepts
from jaxserve.kernels.experts import Sections, one_tile_each, run_experts
from jaxserve.kernels.matmul import gated_dense as plain_gated_dense
from jaxserve.kernels.mosaic import absorbed_attention as mosaic_attention
from jaxserve.kernels.mosaic import gated_matmul, paged_prefill
from jaxserve.kernels.mosaic import grouped_matmul as mosaic_matmul
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.quantized import Quantized, Weight
from jaxserve.kernels.triton import experts as triton_experts
from jaxserve.kernels.triton import latent_attention, quantized_matmul, routing
from jaxserve.kernels.triton import packed_attention as triton_packed
from jaxserve.kernels.triton import paged_attention as triton_attention
from jaxserve.kernels.triton import store as triton_store
from jaxserve.kernels.tuning import Tuning


def declines(op: str, **shape: int) -> str | None:
    """Why no kernel can run `op` at these sizes, if none can."""
    if op in ("paged_attention", "packed_attention", "full_attention") and shape["head_dim"] > 256:
        return f"head size {shape['head_dim']} is above 256"
    if shape.get("nibbles", 0) % 8:
        return f"its rows of {shape['nibbles']} 4-bit weights are not whole 32-bit words"
    if shape.get("group", 0) % 16:
        return f"its quantized weights have a scale for every {shape['group']} inputs, which is no multiple of 16"
    if op in ("store_latents", "absorbed_attention", "expanded_attention"):
        for name, size in shape.items():
            most = 512 if name == "rank" else 128
            if not 16 <= size <= most or size & (size - 1):
                return f"{name} is {size}, and not a power of two from 16 to {most}"
    return None


def store_heads(*arguments: Any, scales: Array | None = None, tuning: Tuning, **options: Any) -> tuple[Array, ...]:
    """A layer with an FP8 pool does not ask for the kernel, but a draft beside it may."""
    run = triton_store.store_heads if scales is None else functools.partial(store.store_heads, scales=scales)
    return run(*arguments, **options)


def store_latents(*arguments: Any, scales: Array | None = None, tuning: Tuning, **options: Any) -> tuple[Array, ...]:
    run = triton_store.store_latents if scales is None else functools.partial(store.store_latents, scales=scales)
    return run(*arguments, **options)


def _phase(q: Array, batch: PagedBatch) -> str:
    return "decode" if len(q) <= len(batch.counts) else "prefill"


def paged_attention(
    q: Array, pool: Array, batch: PagedBatch, *, scale: float, window: int | None = None, tuning: Tuning
) -> Array:
    sizes, long_rows = {"head_bytes": q.shape[-1] * q.dtype.itemsize, "tokens": len(q)}, None
    mosaic = not paged_prefill.declines(tuning.architecture, q, pool, batch, window)
    tile = tuning.tile(f"paged_attention.{_phase(q, batch)}", mosaic, **sizes)
    if "kernel" in tile:
        long_rows = functools.partial(paged_prefill.paged_prefill, q, pool, batch, scale=scale, tile=tile)
        tile = tuning.tile("paged_attention.decode", False, **sizes)
    return triton_attention.paged_attention(q, pool, batch, scale=scale, window=window, tile=tile, long_rows=long_rows)


def absorbed_attention(
    q_latent: Array,
    q_rope: Array,
    pool: Array,
    batch: PagedBatch,
    *,
    scale: float,
    prefix_only: bool = False,
    tuning: Tuning,
) -> Partial:
    mosaic = not mosaic_attention.declines(tuning.architecture, q_latent, pool)
    table = f"absorbed_attention.{_phase(q_latent, batch)}"
    tile = tuning.tile(
        table, mosaic, value_bytes=q_latent.dtype.itemsize, heads=q_latent.shape[1], tokens=len(q_latent)
    )
    kernel = mosaic_attention if "kernel" in tile else latent_attention
    return kernel.absorbed_attention(q_latent, q_rope, pool, batch, scale=scale, prefix_only=prefix_only, tile=tile)


def expanded_attention(q_plain: Array, *arguments: Any, scale: float, tuning: Tuning) -> Array:
    tile = tuning.tile("expanded_attention", value_bytes=q_plain.dtype.itemsize)
    return latent_attention.expanded_attention(q_plain, *arguments, scale=scale, tile=tile)


def packed_attention(q: Array, k: Array, v: Array, lengths: Array, *, scale: float, tuning: Tuning) -> Array:
    tile = tuning.tile("packed_attention", value_bytes=q.dtype.itemsize, head_dim=q.shape[-1])
    return triton_packed.packed_attention(q, k, v, lengths, scale=scale, tile=tile)


def full_attention(q: Array, k: Array, v: Array, *, scale: float, tuning: Tuning) -> Array:
    """cuDNN, or for heads that it does not take, the packed kernel on sequences of equal length."""
    batch, tokens, heads, dim = q.shape
    if cudnn_accepts(dim, q.dtype.itemsize):
        return jax.nn.dot_product_attention(q, k, v, scale=scale, implementation="cudnn")
    q, k, v = (array.reshape(-1, heads, dim) for array in (q, k, v))
    out = packed_attention(q, k, v, jnp.full(batch, tokens, jnp.int32), scale=scale, tuning=tuning)
    return out.reshape(batch, tokens, heads, dim)


def gated_dense(x: Array, weight: Array, *, tuning: Tuning) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    tile = tuning.tile("gated_dense", True, rows=len(rows))
    if "kernel" not in tile or gated_matmul.declines(tuning.architecture, rows, weight, tile):
        return plain_gated_dense(x, weight)
    return gated_matmul.gated_dense(rows, weight, tile=tile).reshape(*x.shape[:2], -1)


def quantized_dense(x: Array, weight: Quantized, *, tuning: Tuning) -> Array:
    """A tile with `library` is for so many rows that cuBLAS wins, even if the weights have to be expanded for it.

    With `fp8_inputs`, cuBLAS takes FP8 weights that have one scale a row as they are.
    """
    rows, matrix = x.reshape(-1, weight.shape[-1]), weight.as_matrix()
    by_row = weight.kind == "fp8" and weight.group == weight.shape[-1]
    mosaic = not by_row and not mosaic_matmul.declines(tuning.architecture, matrix)
    tile = tuning.tile("quantized_dense", mosaic, **_product_sizes(x, weight, len(rows)))
    if by_row and tile.get("fp8_inputs", False):
        return quantized.fp8_dense(x, weight)
    if tile.get("library", False):
        return quantized.quantized_dense(x, weight)
    kernel = mosaic_matmul if "kernel" in tile else quantized_matmul
    return kernel.quantized_dense(rows, matrix, tile=tile | {"has_fp8": tuning.has_fp8}).reshape(
        *x.shape[:2], *weight.shape[:-1]
    )


def _product_sizes(x: Array, weight: Weight, rows_each: int) -> dict[str, int]:
    bits = 4 if getattr(weight, "kind", None) in quantized.NIBBLES else 8
    return {"value_bytes": x.dtype.itemsize, "rows_each": rows_each, "bits": bits}


def route(*arguments: Any, tuning: Tuning) -> tuple[Array, Array]:
    return routing.route(*arguments)


def experts(
    x: Array, gate_up: Any, down: Any, chosen: Array, weights: Array, sets: int = 1, *, tuning: Tuning
) -> Array:
    matrices = [*(gate_up.weights if isinstance(gate_up, Sections) else [gate_up]), down]
    tile_rows, matmul = choose_matmul(x, chosen.size // sets, matrices, tuning)
    sort = one_tile_each if len(x) == 1 and tile_rows < mosaic_matmul.TILE_ROWS else triton_experts.sort_pairs
    return run_experts(x, gate_up, down, sort(chosen, len(down), tile_rows), weights, matmul)


def choose_matmul(x: Array, pairs: int, matrices: list[Weight], tuning: Tuning) -> tuple[int, Callable[..., Array]]:
    """The height of a tile, and the grouped matmul for it."""
    packed = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
    mosaic = len(matrices) <= 2 and not any(mosaic_matmul.declines(tuning.architecture, matrix) for matrix in matrices)
    sizes = _product_sizes(x, (packed or matrices)[0], -(-pairs // len(matrices[0]))) | {"pairs": pairs}
    tile = tuning.tile("experts.quantized" if packed else "experts", mosaic, **sizes)
    if "kernel" in tile:
        return mosaic_matmul.TILE_ROWS, functools.partial(mosaic_matmul.grouped_matmul, tile=tile)

    def matmul(x: Array, weights: Any, *arguments: Any, **options: Any) -> Array:
        if isinstance(weights, Quantized):
            return quantized_matmul.grouped_matmul(
                x, weights, *arguments, **options, tile=tile | {"has_fp8": tuning.has_fp8}
            )
        # A checkpoint may leave one of an expert's two matrices in floats.
        own = tuning.tile("experts", False, **sizes | {"rows_each": 1}) if packed else tile
        return triton_experts.grouped_matmul(x, weights, *arguments, **options, tile=own)

    return tile["block_m"], matmul
