"""What the Hopper kernels share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm, vector

ROWS = 64
"""The height of one warpgroup's matrix instruction."""
MULTIPROCESSORS = 132
PAIRS = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 4), (16, 4), (8, 4), (1,))), warp_dims=(-7,), lane_dims=(-3, -2), vector_dim=-1
)
"""A thread has an element wherever that instruction's left operand gives it two neighbours."""
_SWIZZLED = 1 << 30 | 1024 >> 4
"""The upper half of a matrix descriptor: a swizzle of 128 bytes, with 1,024 from each eight rows to the next."""


def declines(architecture: str, dtype: DTypeLike) -> str | None:
    if architecture != "sm_90":
        return f"it needs Hopper (sm_90), and this GPU is {architecture}"
    return None if dtype in (jnp.bfloat16, jnp.float16) else f"it needs a 16-bit type, and this is {jnp.dtype(dtype)}"


def shared(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int = 128) -> Any:
    """Shared memory in the layout that TMA writes and the tensor cores read."""
    row = swizzle // jnp.dtype(dtype).itemsize
    transforms = (plgpu.TilingTransform((8, row)), plgpu.SwizzleTransform(swizzle))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def specialize(multiply: Callable[[jax.Array], None], copy: Callable[[], None]) -> None:
    """Runs `multiply(0)`, `multiply(1)` and `copy()` on the three warpgroups. The first two get most registers."""
    group = jax.lax.axis_index("warpgroup")

    @pl.when(group < 2)
    def _() -> None:
        plgpu.set_max_registers(232, action="increase")
        multiply(group)

    @pl.when(group == 2)
    def _() -> None:
        plgpu.set_max_registers(40, action="decrease")
        copy()


def drain(drained: Any, steps: jax.Array, stages: int) -> None:
    """Waits for the last uses of the ring, so that no barrier is left with an arrival that nobody saw."""
    pl.loop(jnp.maximum(steps - stages, 0), steps)(
        lambda step: plgpu.barrier_wait(drained.at[jax.lax.rem(step, stages)])
    )


def scores(queries: jax.Array, keys: Any) -> jax.Array:
    def multiply(sums: Any) -> jax.Array:
        plgpu.wgmma(sums, queries, keys.transpose((1, 0)))
        return sums[...]

    return pl.run_scoped(multiply, plgpu.ACC((ROWS, keys.shape[0]), jnp.float32))


def add_product(acc: jax.Array, left: Any, right: Any) -> jax.Array:
    return pl.run_state(lambda sums: plgpu.wgmma(sums, left, right))(plgpu.ACC.init(acc))


def zero_rows(block: Any, kept: jax.Array) -> None:
    """A copy brings in a whole block, whose stale rows may hold NaN; and 0 * NaN is NaN.

    The other warpgroup may be reading these rows, but only for scores that it masks, or once it has zeroed them too.
    """
    for offset in range(0, block.shape[1], 64):
        part = block.at[:, pl.ds(offset, 64)]
        part[...] = jnp.where(iota((ROWS, 64), 0) < kept, part[...], jnp.zeros((), block.dtype))
    plgpu.commit_smem()


def iota(shape: tuple[int, int], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def per_row(values: jax.Array, columns: int) -> jax.Array:
    return jax.lax.broadcast_in_dim(values, (ROWS, columns), (0,))


def load_by_row(values: Any) -> jax.Array:
    """One for each of a panel's rows."""
    return plgpu.load(values, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def sigmoid(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp(-x))


def as_halves(words: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Each 32-bit word of `PAIRS` as two 16-bit floats, the lower first. The registers stay as they are."""
    shape = (words.shape[0], 2 * words.shape[1])

    @plgpu.inline_mgpu(
        arg_types=(PAIRS,), return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), plgpu.Layout.WGMMA)
    )
    def reinterpret(_: Any, words: Any) -> Any:
        pair = mgpu.WGMMA_LAYOUT.registers_element_type(mgpu.utils.dtype_to_ir_type(dtype))
        registers = np.frompyfunc(lambda word: mgpu.utils.bitcast(word, pair), 1, 1)(words.registers)
        registers = registers.reshape(mgpu.WGMMA_LAYOUT.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return reinterpret(words)


def multiply_add(values: jax.Array, factor: float, offsets: jax.Array) -> jax.Array:
    """Of 16-bit floats, in one instruction. The compiler would make two."""
    layout, name = plgpu.Layout.WGMMA, "bf16" if values.dtype == jnp.bfloat16 else "f16"
    twice = int(np.array([factor] * 2, values.dtype).view(np.uint32)[0])

    @plgpu.inline_mgpu(
        arg_types=(layout, layout), return_type=plgpu.ShapeDtypeStruct(values.shape, values.dtype, layout)
    )
    def fused(_: Any, values: Any, offsets: Any) -> Any:
        word = mgpu.utils.dtype_to_ir_type(jnp.int32)

        def of_pair(value: Any, offset: Any) -> Any:
            operands = mgpu.utils.bitcast(value, word), mgpu.c(twice, word), mgpu.utils.bitcast(offset, word)
            result = mgpu.utils.inline_ptx(f"fma.rn.{name}x2 $0, $1, $2, $3;", *operands, result_types=word)
            return mgpu.utils.bitcast(result, value.type)

        registers = np.frompyfunc(of_pair, 2, 1)(values.registers, offsets.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return fused(values, offsets)


def start_fp8_product(spent: jax.Array, left: Any, right: Any) -> jax.Array:
    """`left` times the transpose of `right`, both `shared` with rows of 128 bytes. Only `finish_product` may read it.

    It takes the registers of `spent`. With an accumulator from Pallas, the assembler starts each product in new
    registers while the last is still being read, and spills to make room.
    """
    layout, tiled, count = plgpu.Layout.WGMMA, plgpu.RefType(shared((8, 128), left.dtype).transforms), spent.size // 128
    sums = ", ".join(f"${index}" for index in range(count))
    ptx = "{ .reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned;"
    for part in range(4):
        for name, address in (("a", 2 * count), ("b", 2 * count + 1)):
            ptx += (
                f"bfe.u32 low, ${address}, 4, 14; add.u32 low, low, {2 * part}; mov.b64 {name}, {{low, {_SWIZZLED}}};"
            )
        ptx += f"wgmma.mma_async.sync.aligned.m64n{2 * count}k32.f32.e4m3.e4m3 {{{sums}}}, a, b, {min(part, 1)}, 1, 1;"
    ptx += "wgmma.commit_group.sync.aligned; }"

    @plgpu.inline_mgpu(
        arg_types=(layout, tiled, tiled), return_type=plgpu.ShapeDtypeStruct(spent.shape, spent.dtype, layout)
    )
    def start(_: Any, spent: Any, *operands: Any) -> Any:
        pairs, single, word = spent.registers, spent.mlir_dtype, mgpu.utils.dtype_to_ir_type(jnp.int32)
        results = llvm.inline_asm(
            llvm.StructType.get_literal([single] * count),
            [vector.extract(pair, [], [index]) for pair in pairs.flat for index in range(2)]
            + [llvm.ptrtoint(word, mgpu.utils.memref_ptr(operand)) for operand in operands],
            ptx,
            ",".join(["=f"] * count + [str(index) for index in range(count)] + ["r", "r"]),
            has_side_effects=True,
            convergent=True,
        )

        def pair_at(first: int) -> Any:
            both = [llvm.extractvalue(single, results, [first + index]) for index in range(2)]
            return vector.from_elements(pairs.flat[0].type, both)

        registers = np.frompyfunc(pair_at, 1, 1)(np.arange(0, count, 2).reshape(pairs.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return start(spent, left, right)


def finish_product(started: jax.Array) -> jax.Array:
    plgpu.wgmma_wait(0)
    return here(started)


def here(sums: jax.Array) -> jax.Array:
    """Keeps the compiler from moving the work that makes them past this point, or that which reads them before it."""
    result = plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, layout := plgpu.Layout.WGMMA)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(lambda _, x: mgpu.optimization_barrier(x))(sums)


def wait_for_earlier_kernels() -> None:
    """A kernel that calls this may start before they end. Until then it must not write, nor read what they write."""
    plgpu.griddepcontrol_wait()


def start_next_kernel() -> None:
    """Once every block has called this or ended, the next kernel may run as far as its own wait."""
    plgpu.griddepcontrol_launch_dependents()


def empty_softmax(columns: int) -> tuple[jax.Array, ...]:
    """The maximum, the sum and the result of a running softmax that has seen no key."""
    zeros = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
    return zeros - 1e30, zeros, plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)


def kernel(
    body: Callable[..., None],
    out_type: Any,
    scratch: Any,
    grid: dict[str, int],
    cluster: dict[str, int] | None = None,
    warpgroups: int = 3,
) -> Callable[..., Any]:
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        cluster=tuple((cluster or {}).values()),
        cluster_names=tuple(cluster or ()),
        num_threads=warpgroups if warpgroups > 1 else None,
        thread_name="warpgroup" if warpgroups > 1 else None,
        kernel_name=body.__module__.rpartition(".")[2],
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0 if warpgroups > 1 else 16,
            # The kernels state their layouts. The default mode infers them, and finds none for the attention kernel.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )
