"""Every use of a name that JAX does not promise to keep, and every change to JAX's own tables.

Each function imports what it needs, so a name that moves breaks only the feature that uses it.
`tests/test_jax_internals.py` fails when one does.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax


def distributed_state() -> Any:
    """What `jax.distributed.initialize` set up: `num_processes`, `process_id`, and the key-value store's `client`."""
    from jax._src import distributed

    return distributed.global_state


def backends_are_initialized() -> bool:
    """Whether JAX has used a device, after which this process cannot join others."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def fix_pruning_of_triton_calls() -> None:
    """JAX 0.12 gives its pruning rules a third argument, which jax-triton 0.4.1's rule does not take."""
    from jax.interpreters import partial_eval
    from jax_triton.triton_lib import triton_kernel_call_p

    def keep_call(used_outputs: Any, live_inputs: Any, call: Any) -> tuple[list[bool], Any]:
        return [True] * len(call.invars), call

    partial_eval.dce_rules[triton_kernel_call_p] = keep_call


def keep_unused_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose compiled program keeps the arguments that it does not read, so that they can be donated.

    `jax.jit(keep_unused=True)` keeps them too, but then one of JAX's weak caches holds its own key, and the
    compiled program is never freed.
    """

    @functools.wraps(function)
    def tied(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        return function(*jax.tree.unflatten(structure, _tie().bind(*leaves)))

    return tied


@functools.cache
def _tie() -> Any:
    """An identity that lowers to nothing. JAX prunes it only as a whole, so one output in use keeps every input."""
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    tie = Primitive("tie")
    tie.multiple_results = True
    tie.def_abstract_eval(lambda *types: types)
    mlir.register_lowering(tie, lambda _, *values: values)
    return tie
