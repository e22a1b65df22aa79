"""The one place where a Triton kernel is called from JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax_triton
from jax.interpreters import partial_eval
from jax_triton.triton_lib import triton_kernel_call_p

OPTIONS = {"enable_fp_fusion": True}  # Triton 3.10 turns fused multiply-adds off by default.


def _keep_call(*arguments: Any) -> tuple[list[bool], Any]:
    call = arguments[-1]
    return [True] * len(call.invars), call


# JAX 0.12 gives its pruning rules a third argument, which jax-triton 0.4.1's rule does not take.
partial_eval.dce_rules[triton_kernel_call_p] = _keep_call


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
        backend_options=OPTIONS,
        **constants,
    )
    return [*map(jax.freeze, refs), *results]


def precision_of(array: jax.Array) -> str:
    """For `tl.dot`. float32 means float32, not TF32; 16-bit types use the tensor cores either way."""
    return "ieee" if array.dtype == "float32" else "tf32"
