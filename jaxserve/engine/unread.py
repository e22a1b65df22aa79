"""Keeps the arguments that a program does not read, so that they can still be donated.

`jax.jit(keep_unused=True)` keeps them too, but then one of JAX's weak caches holds its own key, and the
compiled program is never freed.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

# An identity that lowers to nothing. JAX prunes it only as a whole, so one output in use keeps every input.
_tie = Primitive("tie")
_tie.multiple_results = True
_tie.def_abstract_eval(lambda *types: types)
mlir.register_lowering(_tie, lambda _, *values: values)


def keeping_unread(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def tied(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        return function(*jax.tree.unflatten(structure, _tie.bind(*leaves)))

    return tied
