"""Arithmetic whose bits do not depend on the shapes around it, which is what makes inference deterministic.

XLA picks the order of a sum or a product by its size. It also merges neighbouring operations, skips roundings and fuses
multiplications into additions, each as it sees fit for that program. `in_fixed_order` traces a function and runs it
again with all of those choices made. Custom kernels pass through, so each must have a fixed order of its own.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.errors import InvalidArgumentError
from jaxserve.kernels.matmul import precision_of

_TILE_ROWS, _TILE_VALUES = 16, 1024
_APPROXIMATED = {
    "pow",
    "rsqrt",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log1p",
    "logistic",
    "tanh",
    "erf",
    "erfc",
    "sin",
    "cos",
}
_ROUNDS = {"add", "sub", "mul", "square", "integer_pow", "sqrt", *_APPROXIMATED}
_UNORDERED = {"cumsum", "cumprod", "cumlogsumexp", "reduce_prod", "reduce_window_sum", "conv_general_dilated"}
_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "remat2": "jaxpr"}
"""These only say how to differentiate their function."""


def fixed_product(
    rows: Float[Array, "batch rows inputs"], matrices: Float[Array, "batch outputs inputs"], dtype: DTypeLike
) -> Float[Array, "batch rows outputs"]:
    """In tiles of one height, so that the library always gets the same problem."""
    batch, count, inputs = rows.shape
    tiles = jnp.pad(rows, ((0, 0), (0, -count % _TILE_ROWS), (0, 0))).reshape(batch, -1, _TILE_ROWS, inputs)

    def one_tile(index: Array, result: Array) -> Array:
        entry, tile = jnp.divmod(index, tiles.shape[1])
        operands = tiles[entry, tile], matrices[0] if batch == 1 else matrices[entry]
        product = jax.lax.dot_general(*operands, (((1,), (1,)), ((), ())), precision_of(rows.dtype), jnp.float32)
        return result.at[entry, tile].set(product)

    # XLA would take a loop of one turn apart, and merge its product with what is around it.
    turns = jax.lax.optimization_barrier(jnp.int32(batch * tiles.shape[1]))
    result = jax.lax.fori_loop(0, turns, one_tile, jnp.zeros((*tiles.shape[:3], matrices.shape[1]), jnp.float32))
    return _rounded(result.reshape(batch, -1, matrices.shape[1])[:, :count], dtype)


def fixed_sum(rows: Float[Array, "rows size"]) -> Float[Array, " rows"]:
    """Adds the second half of each row to the first, until one number is left. XLA never regroups additions."""
    rows = jnp.pad(rows, ((0, 0), (0, (1 << (rows.shape[1] - 1).bit_length()) - rows.shape[1])))
    while half := rows.shape[1] // 2:
        rows = rows[:, :half] + rows[:, half:]
    return rows[:, 0]


def _in_tiles(function: Callable[..., Array], *arrays: Float[Array, "..."]) -> Array:
    """An elementwise function, by one loop whatever the shape.

    On a CPU it is a polynomial, and the arrays around it decide which of its steps are fused.
    """
    shape = jnp.broadcast_shapes(*map(jnp.shape, arrays))
    size = math.prod(shape)
    flat = (jnp.pad(jnp.broadcast_to(each, shape).ravel(), (0, -size % _TILE_VALUES)) for each in arrays)
    first, *others = (each.reshape(-1, _TILE_VALUES) for each in flat)

    def one_tile(index: Array, values: Array) -> Array:
        return values.at[index].set(function(*(each[index] for each in (values, *others))))

    turns = jax.lax.optimization_barrier(jnp.int32(len(first)))
    return jax.lax.fori_loop(0, turns, one_tile, first).ravel()[:size].reshape(shape)


def in_fixed_order[F: Callable[..., Any]](
    function: F, product: Callable[..., Array], total: Callable[..., Array], *, on_cpu: bool
) -> F:
    """`function` of arrays, with versions of `fixed_product` and `fixed_sum`. It is not differentiable.

    In a product, only the free axes of the left operand, and the batch axes, may differ in size between programs.
    """

    def run(*arguments: Any) -> Any:
        traced, like = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _Rewriter(product, total, on_cpu).run(traced, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(like), results)

    return run  # type: ignore[return-value]


class _Rewriter:
    def __init__(self, product: Callable[..., Array], total: Callable[..., Array], on_cpu: bool) -> None:
        self._product, self._total, self._on_cpu = product, total, on_cpu
        self._rewritten = functools.cache(lambda jaxpr: self._trace(jaxpr))  # Layers of one kind share theirs.

    def run(self, jaxpr: Any, *arguments: Any) -> list[Any]:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*jaxpr.consts, *arguments), strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            with equation.ctx.manager:
                results = self._apply(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _trace(self, jaxpr: Any) -> Any:
        return jax.make_jaxpr(functools.partial(self.run, jaxpr))(*jaxpr.in_avals)

    def _apply(self, equation: Any, inputs: list[Any]) -> Any:
        primitive, params = equation.primitive, equation.params
        if primitive.name in _CALLS:
            return self.run(params[_CALLS[primitive.name]], *inputs)
        if primitive.name == "mpmd_map":  # A Mosaic kernel.
            return primitive.bind(*inputs, **params)
        if params.get("branches_platforms"):
            return self.run(params["branches"][params["branches_platforms"].index(None)], *inputs[1:])
        if primitive.name == "shard_map":
            where = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
            return jax.shard_map(lambda *shares: tuple(self.run(params["jaxpr"], *shares)), **where)(*inputs)
        result = equation.outvars[0].aval if len(equation.outvars) == 1 else None
        is_float = isinstance(result, jax.core.ShapedArray) and result.dtype in (jnp.float32, jnp.bfloat16, jnp.float16)
        if is_float and (value := self._arithmetic(primitive, params, inputs, result)) is not None:
            return [value]
        results = primitive.bind(*inputs, **{name: self._within(value) for name, value in params.items()})
        return results if primitive.multiple_results else [results]

    def _within(self, param: Any) -> Any:
        """The body of a call, a loop or a branch is rewritten too."""
        if isinstance(param, tuple) and param and isinstance(param[0], core.Jaxpr):
            return tuple(map(self._rewritten, param))
        return self._rewritten(param) if isinstance(param, core.Jaxpr) else param

    def _arithmetic(self, primitive: Any, params: Mapping[str, Any], inputs: list[Any], result: Any) -> Array | None:
        """None for an operation that is exact."""
        name, dtype = primitive.name, result.dtype
        if name in _UNORDERED:
            raise InvalidArgumentError(f"Deterministic inference has no fixed order for {name}, which this model uses.")
        if name == "dot_general":
            (contracted, batch), common = params["dimension_numbers"], jnp.result_type(*inputs)
            rows, matrices = map(_as_matrices, (each.astype(common) for each in inputs), batch, contracted)
            return self._product(rows, matrices, dtype).reshape(result.shape)
        if name == "convert_element_type" and dtype != jnp.float32 and jnp.result_type(*inputs) != dtype:
            return _rounded(jnp.asarray(inputs[0], jnp.float32), dtype)
        if name not in ("reduce_sum", "div", *_ROUNDS):
            return None
        wide = [_widened(each) for each in inputs]
        if name == "reduce_sum":
            return _rounded(self._total(_as_matrices(wide[0], (), params["axes"])[0]).reshape(result.shape), dtype)
        if name == "div":  # XLA does the same for some shapes of the divisor.
            return _rounded(wide[0] * _rounded(1 / wide[1], jnp.float32), dtype)
        compute = functools.partial(primitive.bind, **params)
        return _rounded(_in_tiles(compute, *wide) if self._on_cpu and name in _APPROXIMATED else compute(*wide), dtype)


def _as_matrices(x: Array, batch: Any, contracted: Any) -> Float[Array, "batch free contracted"]:
    groups = (batch, [axis for axis in range(x.ndim) if axis not in (*batch, *contracted)], contracted)
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return jnp.transpose(x, [axis for group in groups for axis in group]).reshape(sizes)


def _widened(x: Any) -> Any:
    return jnp.asarray(x, jnp.float32) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x


def _rounded(x: Float[Array, "..."], dtype: DTypeLike) -> Array:
    """A float32 result as `dtype`, in a way that no compiler can merge with the next operation."""
    if dtype == jnp.float32:
        return jax.lax.select(x == x, x, -x)  # It changes only NaN, but a compiler cannot tell.
    kind = jnp.finfo(dtype)
    return jax.lax.reduce_precision(x, kind.nexp, kind.nmant).astype(dtype)
