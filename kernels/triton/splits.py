"""What the attention kernels share: page lookup, the running softmax, and merging the items of a `work_plan`."""

import triton
import triton.language as tl
from jaxtyping import Array, Float
from triton.language.extra.cuda import gdc_launch_dependents

from jaxserve.kernels.attention.work_plan import Plan
from jaxserve.kernels.triton import launch

NO_SCORE = tl.constexpr(-1e30)
"""Where a running maximum starts. Finite, so that a query which has seen no key gives zeros and not NaN."""


@triton.jit
def let_next_start(STARTS_NEXT: tl.constexpr):
    """From Hopper on, a product that follows can then fetch its weights meanwhile."""
    if STARTS_NEXT:
        gdc_launch_dependents()


@triton.jit
def read_item(items, index, page_table, TABLE_WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, SPLIT: tl.constexpr):
    """A work item's first token, tokens, first position, page list, first key, end key, and its tile's splits."""
    item = items + index * 8
    table = page_table + tl.load(item + 3) * TABLE_WIDTH
    begin, end = tl.multiple_of(tl.load(item + 4), BLOCK_N), tl.load(item + 5)
    return tl.load(item), tl.load(item + 1), tl.load(item + 2), table, begin, end, tl.load(item + 6) if SPLIT else 1


@triton.jit
def item_number(items, index):
    """Where a work item's partial result goes."""
    return tl.load(items + index * 8 + 7)


@triton.jit
def entry_rows(table, first_key, live, PAGE: tl.constexpr, BLOCK_N: tl.constexpr):
    """Pool rows of a block of keys, in 64 bits: a pool can hold more than 2**31 values."""
    if PAGE % BLOCK_N == 0:
        page = tl.load(table + first_key // PAGE).to(tl.int64)
        rows = page * PAGE + first_key % PAGE + tl.arange(0, BLOCK_N)
    else:
        keys = first_key + tl.arange(0, BLOCK_N)
        rows = tl.load(table + keys // PAGE, live, 0).to(tl.int64) * PAGE + keys % PAGE
    return rows


@triton.jit
def accumulate(scores, v, top, total, acc, SCALE: tl.constexpr, PRECISION: tl.constexpr):
    """One block of a running softmax, in base 2. `SCALE` includes log2(e)."""
    new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_top[:, None])
    decay = tl.exp2(top - new_top)
    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision=PRECISION)
    return new_top, total * decay + tl.sum(weights, 1), acc


@triton.jit
def store_result(out, partial, log_sums, out_rows, part_rows, live, splits, top, total, acc, DIM: tl.constexpr):
    """Writes a work item's rows: to the output if it is its tile's only item, else as a partial result."""
    dims = tl.arange(0, acc.shape[1])[None, :]
    mask = live[:, None] & (dims < DIM)
    total = tl.where(total == 0, 1.0, total)
    acc = acc * (1.0 / total)[:, None]
    if splits == 1:
        tl.store(out + out_rows.to(tl.int64)[:, None] * DIM + dims, acc.to(out.dtype.element_ty), mask)
    else:
        tl.store(partial + part_rows[:, None] * DIM + dims, acc, mask)
        tl.store(log_sums + part_rows, top + tl.log2(total), live)


@triton.jit
def merge_splits_kernel(
    tiles,
    partial,
    log_sums,
    out,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    STARTS_NEXT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    let_next_start(STARTS_NEXT)
    tile = tiles + tl.program_id(0) * 4
    start, size, first_item, splits = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    if splits > 1:
        heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
        dims = tl.arange(0, BLOCK_DIM)
        for token in range(tl.program_id(2), size, tl.num_programs(2)):
            top = tl.full([BLOCK_HEADS], NO_SCORE, tl.float32)
            total = tl.zeros([BLOCK_HEADS], tl.float32)
            acc = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
            for done in range(0, splits, BLOCK_SPLITS):
                split = done + tl.arange(0, BLOCK_SPLITS)[:, None]
                part = (first_item + split) * TILE_TOKENS + token
                rows = part * HEADS + heads[None, :]
                live = (split < splits) & (heads < HEADS)[None, :]
                sums = tl.load(log_sums + part * PADDED_HEADS + heads[None, :], live, NO_SCORE)
                parts = tl.load(partial + rows[:, :, None] * DIM + dims, live[:, :, None] & (dims < DIM), 0.0)
                new_top = tl.maximum(top, tl.max(sums, 0))
                weights, decay = tl.exp2(sums - new_top[None, :]), tl.exp2(top - new_top)
                acc = acc * decay[:, None] + tl.sum(parts.to(tl.float32) * weights[:, :, None], 0)
                total = total * decay + tl.sum(weights, 0)
                top = new_top
            target = out + ((start + token) * HEADS + heads)[:, None] * DIM + dims
            tl.store(target, (acc / total[:, None]).to(out.dtype.element_ty), (heads < HEADS)[:, None] & (dims < DIM))


def merge_splits(
    plan: Plan,
    partial: Float[Array, "items tile_tokens heads dim"],
    log_sums: Float[Array, "items tile_tokens padded_heads"],
    out: Float[Array, "tokens ... dim"],
    *,
    starts_next: bool = False,
) -> Float[Array, "tokens ... dim"]:
    """Fills in the rows of `out` whose tiles were split."""
    _, tile_tokens, heads, dim = partial.shape
    block_dim = triton.next_power_of_2(dim)
    # A small batch has many splits and needs many programs; a large one has few splits and many idle programs.
    block_heads = 1 if len(plan.tiles) <= 16 else max(512 // block_dim, 1)
    return launch.launch(
        merge_splits_kernel,
        (plan.tiles, partial, log_sums),
        updated=(out,),
        grid=(len(plan.tiles), triton.cdiv(heads, block_heads), min(tile_tokens, len(out)) if block_heads == 1 else 1),
        HEADS=heads,
        PADDED_HEADS=log_sums.shape[-1],
        TILE_TOKENS=tile_tokens,
        DIM=dim,
        STARTS_NEXT=starts_next,
        BLOCK_HEADS=block_heads,
        BLOCK_SPLITS=32 if block_heads == 1 else 4,
        BLOCK_DIM=block_dim,
    )[0]
