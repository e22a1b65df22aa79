"""Ragged batches over pools in which everything that a kernel must not read is NaN."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.kernels.paged import PagedBatch

BATCHES = {  # (new tokens, context) for each row; then the padded numbers of tokens and rows.
    "one long decode": ([(1, 700)], 1, 1),
    "uneven decodes": ([(1, 1), (1, 64), (1, 65), (1, 450), (1, 17)], 8, 8),
    "short runs among decodes": ([(1, 90), (5, 200), (3, 3), (1, 130)], 16, 16),
    "prefill": ([(150, 150)], 160, 4),
    "mixed": ([(1, 77), (70, 201), (1, 2), (33, 33)], 128, 6),
    "chunks across tiles": ([(1, 77), (3, 130), (140, 396), (1, 2), (9, 9), (120, 127)], 512, 8),
}


def paged_batch(random, name, page_size, entry_shape, dtype, window=None):
    """Returns the pool, the batch, and each row's (first token, new tokens, entries of its whole context)."""
    rows, tokens, max_rows = BATCHES[name]
    width = -(-max(context for _, context in rows) // page_size) + 1
    table = random.permutation(np.arange(1, (max_rows + 1) * width + 1)).reshape(max_rows + 1, width)
    table_rows = random.permutation(max_rows + 1)[:max_rows]
    pool = np.full((table.size + 1, page_size, *entry_shape), np.nan, np.float32)
    contexts, start = [], 0
    for row, (new, context) in enumerate(rows):
        entries = random.normal(size=(context, *entry_shape)).astype(dtype).astype(np.float32)
        kept = np.arange(0 if window is None else max(context - new - window + 1, 0), context)
        pool[table[table_rows[row], kept // page_size], kept % page_size] = entries[kept]
        contexts.append((start, new, entries))
        start += new
    counts, lengths = np.pad(np.array(rows).T, ((0, 0), (0, max_rows - len(rows))))
    batch = PagedBatch(*(jnp.asarray(a, jnp.int32) for a in (counts, lengths, table_rows, table, np.zeros(tokens))))
    return jnp.asarray(pool, dtype), batch, contexts


def abstract_batch(tokens):
    return PagedBatch(*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((8,), (8,), (8,), (9, 32), (tokens,))))
