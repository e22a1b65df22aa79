"""The one place where a Triton kernel is called from JAX.

The host sets each call up again in every step, even inside a CUDA graph: a profile showed about 4 µs for each.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax_triton

from jaxserve.jax_internals import fix_pruning_of_triton_calls

fix_pruning_of_triton_calls()


def launch(
    kernel: Any,
    inputs: Sequence[jax.Array],
    *,
    updated: Sequence[jax.Array] = (),
    outputs: Sequence[jax.ShapeDtypeStruct] = (),
    grid: tuple[int, ...],
    warps: int = 4,
    stages: int = 1,
    **constants: Any,
) -> list[jax.Array]:
    """Runs `kernel(*inputs, *updated, *outputs, **constants)`; returns `updated`, written in place, then `outputs`."""
    refs = [jax.new_ref(array) for array in updated]
    results = jax_triton.triton_call(
        *inputs,
        *refs,
        kernel=kernel,
        name=kernel.__name__,
        out_type=tuple(outputs),
        grid=grid,
        num_warps=warps,
        num_stages=stages,
        backend_options={"enable_fp_fusion": True},  # Left unsaid, Triton warns that its default will change.
        **constants,
    )
    return [*map(jax.freeze, refs), *results]


def precision_of(array: jax.Array) -> str:
    """For `tl.dot`. float32 means float32, not TF32; 16-bit types use the tensor cores either way."""
    return "ieee" if array.dtype == "float32" else "tf32"
