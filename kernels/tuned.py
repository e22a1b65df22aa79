"""The tuned version of each op: it looks up a tile for the problem's size, and runs the kernel that the tile names.

An entry with `"kernel": "mosaic"` is passed over where that kernel declines; all others run Triton, or with
`library` cuBLAS. The Mosaic kernels need Hopper and 16-bit activations. Each function has the name of its `Op` in
`ops.py`, and takes the arguments of that one's reference and a `Tuning`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxserve.kernels import experts as plain_experts
from jaxserve.kernels import quantized, store
from jaxserve.kernels.attention import causal
from jaxserve.kernels.attention.bidirectional import cudnn_accepts
from jaxserve.kernels.attention.causal import Partial
from jaxserve.kernels.experts import SILU, Adapters, Biases, Gate, Groups, Sections, one_tile_each, run_experts
from jaxserve.kernels.matmul import dense_op, finished
from jaxserve.kernels.mosaic import absorbed_attention as mosaic_attention
from jaxserve.kernels.mosaic import add_norm as mosaic_norm
from jaxserve.kernels.mosaic import dense_matmul, paged_prefill, streamed_matmul
from jaxserve.kernels.mosaic import grouped_matmul as mosaic_matmul
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.quantized import Quantized, Weight
from jaxserve.kernels.triton import by_head as triton_by_head
from jaxserve.kernels.triton import conversions, fixed_order, latent_attention, low_rank, quantized_matmul, routing
from jaxserve.kernels.triton import delta as triton_delta
from jaxserve.kernels.triton import experts as triton_experts
from jaxserve.kernels.triton import packed_attention as triton_packed
from jaxserve.kernels.triton import paged_attention as triton_attention
from jaxserve.kernels.triton import sparse as triton_sparse
from jaxserve.kernels.triton import store as triton_store
from jaxserve.kernels.triton.gradients import attention as trained_attention
from jaxserve.kernels.triton.gradients import experts as trained_experts
from jaxserve.kernels.tuning import Tuning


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
    q: Array, pool: Array, batch: PagedBatch, *, window: int | None = None, tuning: Tuning, **options: Any
) -> Array:
    """Triton, and on Hopper Mosaic for the prompts of a large step. Decode rows beside them still take Triton."""
    sizes = {"head_bytes": q.shape[-1] * q.dtype.itemsize, "value_bytes": q.dtype.itemsize, "tokens": len(q)}
    long_rows = None
    mosaic = not paged_prefill.declines(tuning.architecture, q, pool, batch, window)
    tile = tuning.tile(f"paged_attention.{_phase(q, batch)}", mosaic=mosaic, **sizes)
    if "kernel" in tile:
        long_rows = functools.partial(paged_prefill.paged_prefill, q, pool, batch, tile=tile, **options)
        tile = tuning.tile("paged_attention.decode", mosaic=False, **sizes)
    return triton_attention.paged_attention(q, pool, batch, window=window, tile=tile, long_rows=long_rows, **options)


def by_head(x: Array, *arguments: Any, tuning: Tuning, **options: Any) -> Array:
    tile = tuning.tile("by_head", value_bytes=x.dtype.itemsize, tokens=len(x))
    return triton_by_head.by_head(x, *arguments, **options, tile=tile)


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
    """On Hopper, Mosaic is the faster above 32 heads or for a few tokens, and Triton elsewhere."""
    mosaic = not mosaic_attention.declines(tuning.architecture, q_latent, pool)
    table = f"absorbed_attention.{_phase(q_latent, batch)}"
    tile = tuning.tile(
        table, mosaic=mosaic, value_bytes=q_latent.dtype.itemsize, heads=q_latent.shape[1], tokens=len(q_latent)
    )
    kernel = mosaic_attention if "kernel" in tile else latent_attention
    return kernel.absorbed_attention(q_latent, q_rope, pool, batch, scale=scale, prefix_only=prefix_only, tile=tile)


def expanded_attention(
    q_plain: Array, q_rope: Array, kv: Array, *arguments: Any, scale: float, tuning: Tuning
) -> Array:
    widest = max(q_plain.shape[-1], kv.shape[-1] - q_plain.shape[-1])
    tile = tuning.tile("expanded_attention", value_bytes=q_plain.dtype.itemsize, head_dim=widest)
    return latent_attention.expanded_attention(q_plain, q_rope, kv, *arguments, scale=scale, tile=tile)


def select_tokens(q: Array, *arguments: Any, top_k: int, tuning: Tuning) -> Array:
    tile = tuning.tile("select_tokens", value_bytes=q.dtype.itemsize)
    return triton_sparse.select_tokens(q, *arguments, top_k=top_k, tile=tile)


def sparse_attention(q_latent: Array, *arguments: Any, scale: float, tuning: Tuning) -> Array:
    tile = tuning.tile("sparse_attention", value_bytes=q_latent.dtype.itemsize, tokens=len(q_latent))
    return triton_sparse.sparse_attention(q_latent, *arguments, scale=scale, tile=tile)


def delta_net(
    mixed: Array, rates: Array, weights: Any, matrices: Array, *arguments: Any, tuning: Tuning
) -> tuple[Array, Array, Array]:
    step = tuning.tile("delta_net.step", tokens=len(mixed))
    tile = tuning.tile("delta_net.tile", value_bytes=mixed.dtype.itemsize, key_dim=matrices.shape[3])
    return triton_delta.delta_net(mixed, rates, weights, matrices, *arguments, step=step, tile=tile)


def packed_attention(
    q: Array,
    k: Array,
    v: Array,
    lengths: Array,
    *,
    scale: float,
    reach: int | None = None,
    bias: Array | None = None,
    tuning: Tuning,
) -> Array:
    tile = tuning.tile("packed_attention", value_bytes=q.dtype.itemsize, head_dim=q.shape[-1])
    return triton_packed.packed_attention(q, k, v, lengths, scale=scale, tile=tile, reach=reach, bias=bias)


def full_attention(q: Array, k: Array, v: Array, *, scale: float, tuning: Tuning) -> Array:
    """cuDNN, or for heads that it does not take, the packed kernel on sequences of equal length."""
    batch, tokens, heads, dim = q.shape
    if cudnn_accepts(dim, q.dtype.itemsize):
        return jax.nn.dot_product_attention(q, k, v, scale=scale, implementation="cudnn")
    q, k, v = (array.reshape(-1, heads, dim) for array in (q, k, v))
    out = packed_attention(q, k, v, jnp.full(batch, tokens, jnp.int32), scale=scale, tuning=tuning)
    return out.reshape(batch, tokens, heads, dim)


def sequence_attention(
    q: Array, k: Array, v: Array, positions: Array, present: Array, *, tuning: Tuning, **options: Any
) -> Array:
    """An empty tile leaves it to XLA: short sequences, float32, and heads that are too wide."""
    sizes = {"value_bytes": q.dtype.itemsize, "tokens": q.shape[1], "head_dim": max(q.shape[-1], v.shape[-1])}
    if tile := tuning.tile("sequence_attention", mosaic=False, **sizes):
        return trained_attention.sequence_attention(q, k, v, present, **options, tile=tile)
    return causal.sequence_attention(q, k, v, positions, present, **options)


def sequence_experts(
    x: Array, gate_up: Any, down: Any, chosen: Array, weights: Array, sets: int = 1, *, tuning: Tuning, **options: Any
) -> Array:
    sizes = {"value_bytes": x.dtype.itemsize, "tokens": len(x), "rows_each": chosen.size // len(down)}
    if not (tile := tuning.tile("sequence_experts", mosaic=False, **sizes)):
        return plain_experts.experts(x, gate_up, down, chosen, weights, sets, **options)
    groups = plain_experts.sort_pairs(chosen, len(down), tile["block_m"])
    matmul = functools.partial(trained_experts.grouped_matmul, tile=tile)
    return run_experts(x, gate_up, down, groups, weights, matmul, **options)


def add_norm(stream: Array, parts: Array, norm: store.Norm, *, tuning: Tuning) -> tuple[Array, Array]:
    tile = tuning.tile("add_norm", mosaic=not mosaic_norm.declines(tuning.architecture, stream), rows=len(stream))
    if "kernel" in tile:
        return mosaic_norm.add_norm(stream, parts, norm, waits_first=tile.get("waits_first", False))
    return store.add_norm(stream, parts, norm)


def dense(x: Array, weight: Array, *, gate: Gate | None = None, in_parts: bool = False, tuning: Tuning) -> Array:
    """`dense.gated` has the ranges of rows in which that kernel beats cuBLAS on Llama-3.1-8B's MLP.

    It does at 96, 128, 224 and 256 rows, and from 512 on. It gained nothing at 160 or 192, where much of the second
    tile of rows is empty. The kernel works out its own tile sizes.
    """
    if (y := _of_few_rows(x, weight, weight.shape[: 2 - x.ndim], gate, in_parts, tuning)) is not None:
        return y
    rows = x.reshape(-1, x.shape[-1])
    tile = tuning.tile("dense.gated", mosaic=True, rows=len(rows))
    if gate is None or "kernel" not in tile or dense_matmul.declines(tuning.architecture, rows, weight, tile):
        return dense_op(x, weight, gate=gate, in_parts=in_parts)
    y = dense_matmul.dense(rows, weight, gate=gate, tile=tile)
    return finished(y.reshape(*x.shape[:2], -1), None, in_parts)


def _of_few_rows(
    x: Array, weight: Weight, outputs: tuple[int, ...], gate: Gate | None, in_parts: bool, tuning: Tuning
) -> Array | None:
    """The product by the kernel that streams its weights, or None where another has to run or is faster.

    On an H100, others are faster for one row, unless it has 4 bits, and cuBLAS is as fast from 96 rows on.
    """
    rows, outputs = x.reshape(math.prod(x.shape[:2]), -1), outputs[gate is not None :]
    matrix = jax.tree.map(lambda array: array.reshape(*[2] * (gate is not None), math.prod(outputs), -1), weight)
    tile = tuning.tile("dense.few", mosaic=_streams(rows, matrix, tuning), rows=len(rows), bits=_bits(weight))
    if "kernel" not in tile:
        return None
    parts = streamed_matmul.dense(rows, matrix, gate=gate, in_parts=in_parts, tile=tile)
    return parts.reshape(*[-1] * in_parts, *x.shape[:2], *outputs)


def _streams(rows: Array, matrix: Weight, tuning: Tuning) -> bool:
    return (len(rows) < 8 or len(rows) % 8 == 0) and not streamed_matmul.declines(tuning.architecture, rows, matrix)


def add_low_rank(parts: Array, x: Array, *arguments: Any, gate: Gate | None, tuning: Tuning) -> Array:
    tile = tuning.tile("add_low_rank", value_bytes=x.dtype.itemsize, tokens=x.shape[1])
    return low_rank.add_low_rank(parts, x, *arguments, gate=gate, tile=tile)


def fixed_product(rows: Array, matrices: Array, dtype: Any, *, tuning: Tuning) -> Array:
    """On Hopper all three kernels give the same bits, since each adds the products of 16 inputs at a time, in order."""
    x, matrix = rows[0], matrices[0]
    sizes = {"value_bytes": x.dtype.itemsize, "rows": len(x), "outputs": len(matrix), "matrices": len(rows)}
    tile = tuning.tile("fixed_product", mosaic=len(rows) == 1 and dtype == x.dtype, **sizes)
    if tile.get("streams", False):
        if _streams(x, matrix, tuning):
            return streamed_matmul.dense(x, matrix, gate=None, in_parts=False, tile=tile, waits_first=True)
    elif "kernel" in tile and not dense_matmul.declines(tuning.architecture, x, matrix, tile):
        return dense_matmul.dense(x, matrix, gate=None, tile=tile)[None]
    return fixed_order.fixed_product(rows, matrices, dtype, tile=tuning.tile("fixed_product", mosaic=False, **sizes))


def fixed_sum(rows: Array, *, tuning: Tuning) -> Array:
    return fixed_order.fixed_sum(rows)


def quantized_dense(
    x: Array, weight: Quantized, *, gate: Gate | None = None, in_parts: bool = False, tuning: Tuning
) -> Array:
    """A tile with `library` is for so many rows that cuBLAS wins, even if the weights have to be expanded for it.

    With `fp8_inputs`, cuBLAS takes FP8 weights that have one scale a row as they are.
    """
    if (y := _of_few_rows(x, weight, weight.shape[:-1], gate, in_parts, tuning)) is not None:
        return y
    rows, outputs = x.reshape(-1, weight.shape[-1]), weight.shape[:-1]
    by_row, matrix = weight.format.native_fp8 and weight.group == weight.shape[-1], weight.as_matrix()
    mosaic = not mosaic_matmul.declines(tuning.architecture, weight[None] if gate else matrix)
    sizes = _product_sizes(x, weight, len(rows)) | {"scales_each": weight.scales.shape[-1]}
    tile = tuning.tile("quantized_dense", mosaic=mosaic, **sizes)
    if by_row and tile.get("fp8_inputs", False):
        y = quantized.fp8_dense(x, weight)
    elif tile.get("library", False):
        y = quantized.quantized_dense(x, weight)
    elif "kernel" in tile:
        y = mosaic_matmul.quantized_dense(rows, weight if gate else matrix, gate=gate, tile=tile)
        outputs, gate = outputs[gate is not None :], None
    else:
        y = quantized_matmul.quantized_dense(rows, matrix, tile=tile | {"has_fp8": tuning.has_fp8})
    return finished(y.reshape(*x.shape[:2], *outputs), gate, in_parts)


def _product_sizes(x: Array, weight: Weight, rows_each: int) -> dict[str, int]:
    return {"value_bytes": x.dtype.itemsize, "rows_each": rows_each, "bits": _bits(weight)}


def _bits(weight: Weight) -> int:
    return weight.format.bits if isinstance(weight, Quantized) else 16


def route(*arguments: Any, tuning: Tuning) -> tuple[Array, Array]:
    return routing.route(*arguments)


def experts(
    x: Array,
    gate_up: Any,
    down: Any,
    chosen: Array,
    weights: Array,
    sets: int = 1,
    *,
    gate: Gate = SILU,
    biases: Biases | None = None,
    adapters: Adapters | None = None,
    tuning: Tuning,
) -> Array:
    """Triton, or Mosaic for few or many rows. A single token skips the sort: each of its experts is a tile."""
    matrices = [*(gate_up.weights if isinstance(gate_up, Sections) else [gate_up]), down]
    pairs, plain = chosen.size // sets, not adapters
    streamed = plain and not isinstance(gate_up, Sections) and _streamed_matmul(x, pairs, matrices, tuning)
    tile_rows, matmul = streamed or choose_matmul(x, pairs, matrices, tuning, plain=plain)
    sort = one_tile_each if len(x) == 1 and tile_rows < mosaic_matmul.TILE_ROWS else triton_experts.sort_pairs
    groups = sort(chosen, len(down), tile_rows)
    y = run_experts(x, gate_up, down, groups, weights, matmul, gate=gate, biases=biases, adapters=adapters)
    # Joined with a norm that reads it, the sum over the choices would be made from a stored copy of each.
    return jax.lax.optimization_barrier(y) if tile_rows >= mosaic_matmul.TILE_ROWS else y


def _streamed_matmul(
    x: Array, pairs: int, matrices: list[Weight], tuning: Tuning
) -> tuple[int, Callable[..., Array]] | None:
    takes = not any(streamed_matmul.declines(tuning.architecture, x, matrix) for matrix in matrices)
    sizes = {"value_bytes": x.dtype.itemsize, "pairs": pairs, "rows_each": -(-pairs // len(matrices[0]))}
    tile = tuning.tile("experts.few", mosaic=takes, bits=_bits(matrices[0]), **sizes)
    return (tile["rows"], functools.partial(streamed_matmul.grouped_matmul, tile=tile)) if "kernel" in tile else None


def _of_tall_tiles(x: Array, weights: Weight, groups: Groups, *, gather: bool, **options: Any) -> Array:
    in_order = functools.partial(triton_experts.sorted_rows, groups=groups) if gather else None
    return mosaic_matmul.grouped_matmul(x, weights, groups.tile_experts, in_order, **options)


def choose_matmul(
    x: Array, pairs: int, matrices: list[Weight], tuning: Tuning, *, plain: bool = True
) -> tuple[int, Callable[..., Array]]:
    """The height of a tile, and the grouped matmul for it. Mosaic needs it `plain`: with no adapters.

    A tile that `expands` is for so many rows that it pays to write quantized weights out as floats, matrix by matrix.
    """
    packed = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
    declined = any(mosaic_matmul.declines(tuning.architecture, matrix) for matrix in matrices)
    mosaic = len(matrices) <= 2 and plain and not declined
    sizes = _product_sizes(x, (packed or matrices)[0], -(-pairs // len(matrices[0]))) | {"pairs": pairs}
    megabytes = x.dtype.itemsize * max(math.prod(matrix.shape) for matrix in matrices) // 10**6
    tile = tuning.tile("experts.quantized" if packed else "experts", mosaic=mosaic, megabytes=megabytes, **sizes)
    if tile.get("expands", False):
        floats: Any = [jax.ShapeDtypeStruct(matrix.shape, x.dtype) for matrix in matrices]
        tile_rows, of_floats = choose_matmul(x, pairs, floats, tuning, plain=plain)

        def expanding(x: Array, weights: Any, *arguments: Any, **options: Any) -> Array:
            x, weights = quantized.when_needed(x, weights)
            if isinstance(weights, Quantized):
                weights = conversions.expand(weights, x.dtype, tile=tuning.tile("experts.expansion"))
            return of_floats(x, weights, *arguments, **options)

        return tile_rows, expanding
    if "kernel" in tile:
        return mosaic_matmul.TILE_ROWS, functools.partial(_of_tall_tiles, tile=tile)

    def matmul(x: Array, weights: Any, *arguments: Any, **options: Any) -> Array:
        if isinstance(weights, Quantized):
            return quantized_matmul.grouped_matmul(
                x, weights, *arguments, **options, tile=tile | {"has_fp8": tuning.has_fp8}
            )
        # A checkpoint may leave one of an expert's two matrices in floats.
        own = tuning.tile("experts", mosaic=False, **sizes | {"rows_each": 1}) if packed else tile
        return triton_experts.grouped_matmul(x, weights, *arguments, **options, tile=own)

    return tile["block_m"], matmul
