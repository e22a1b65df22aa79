"""New values for a loaded model's parameters, from arrays. All is checked first, and copied on the devices later."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxserve.checkpoint.io.lazy import LazyTensor
from jaxserve.checkpoint.mapping.fused import split_fused
from jaxserve.checkpoint.mapping.names import Piece, pieces_of
from jaxserve.checkpoint.mapping.stacked import unstacked
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.models.layers.decoder import LayerStack
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.params import parameters

type Changes = dict[tuple[Any, ...], Callable[[jax.Array], jax.Array]]
"""By a parameter's path, from its value to a new array."""

_ANOTHER = "The new weights are for another family or config than the served ones"
_MAY_DIFFER = {"dtype", "shares", "needs", "origin", "cache_spec", "cache_scales", "fp8_cache"}
"""These say how a model is held, and not what it computes."""


def changed[M: nnx.Module](model: M, changes: Changes) -> M:
    """`model` itself stays as it is. Values that are not finite, as the model holds them, are refused."""
    new = jax.tree.map(lambda array: array, model)
    modules, finite = dict(nnx.iter_graph(new)), {}
    for path, param in parameters(new):
        if path in changes:
            param.set_value(value := changes[path](param.get_value()))
            if jnp.issubdtype(dtype := _number_type(modules[path[:-1]], path[-1], value), jnp.floating):
                finite[".".join(map(str, path))] = _all_finite(value, dtype)
    if broken := [name for name, flag in jax.device_get(finite).items() if not flag]:
        more = f" (and {len(broken) - 1} more)" * (len(broken) > 1)
        raise CheckpointError(
            f"The new {broken[0]}{more} holds NaN, infinity or a number too large for the served dtype. "
            "Training may have diverged; use an earlier checkpoint."
        )
    return jax.block_until_ready(new)


def _number_type(module: Any, name: str, value: jax.Array) -> np.dtype:
    """FP8 weights, and the FP8 scales of FP4 weights, are held as bytes."""
    if not isinstance(module, Linear) or module.format is None:
        return value.dtype
    view = {"weight": module.format.value_dtype, "scales": module.format.scale_view}.get(name)
    return value.dtype if view is None else view


@functools.partial(jax.jit, static_argnums=1)
def _all_finite(value: jax.Array, dtype: np.dtype) -> jax.Array:
    return jnp.isfinite(value.view(dtype)).all()


def _check_config(model: LayerStack, other: LayerStack) -> None:
    if type(other) is not type(model) or dataclasses.replace(other.config, shares=model.config.shares) != model.config:
        raise CheckpointError(f"{_ANOTHER}. Start a new engine.")


def check_alike(model: LayerStack, other: LayerStack) -> None:
    """Whether the programs that were compiled for one serve the other."""
    _check_config(model, other)

    def described(module: LayerStack) -> dict[Any, Any]:
        kinds = {path: getattr(node, "kind", None) for path, node in nnx.iter_graph(module)}
        return {
            ".".join(map(str, path)): f"{kinds[path[:-1]] or 'float'}{list(param.shape)}"
            for path, param in parameters(module)
            if path[-1] != "cache_scales"
        }

    served, given = described(model), described(other)
    for name in sorted(served.keys() | given.keys()):
        if served.get(name) != given.get(name):
            raise CheckpointError(
                f"{name} is {given.get(name, 'missing')} in the new weights, but {served.get(name, 'missing')} in the "
                "served ones. Load both with the same quantization, tp_size, ep_size and shared-expert fusion."
            )
    served, given = dict(_settings(model)), dict(_settings(other))
    for name in (name for name in served if served[name] != given.get(name)):
        raise CheckpointError(f"{_ANOTHER}: {name} is {given.get(name)}, not {served[name]}. Start a new engine.")


def _settings(model: LayerStack) -> Iterator[tuple[str, Any]]:
    """All that the modules hold besides weights, such as activations, windows and routing."""
    for path, node in nnx.iter_graph(model):
        for key, value in vars(node).items() if isinstance(node, nnx.Module) else ():
            if key.startswith("_") or key in _MAY_DIFFER or isinstance(value, nnx.Module | nnx.Variable):
                continue
            fields = vars(value) if dataclasses.is_dataclass(value) else {key: value}
            yield from ((".".join(map(str, (*path, name))), fields[name]) for name in fields if name not in _MAY_DIFFER)


def from_module(model: LayerStack, other: LayerStack, copy: bool = True) -> Changes:
    check_alike(model, other)
    values = {path: _checked(".".join(map(str, path)), param.get_value()) for path, param in parameters(other)}
    return {path: functools.partial(_copy, value, copy=copy) for path, value in values.items()}


def from_pairs(model: LayerStack, pairs: Iterable[tuple[str, Any]] | Mapping[str, Any]) -> Changes:
    """Any of the checkpoint's tensors, by its names or by those that transformers has in memory."""
    given: dict[str, Any] = {}
    for name, array in published(model, pairs):
        if given.setdefault(name, array) is not array:
            raise InvalidArgumentError(f"{name} is given twice. Pass each tensor once.")
    wrapped = {
        name: LazyTensor(Path("the update"), a.dtype, a.shape, functools.partial(lambda a: a, a))
        for name, a in given.items()
    }
    tensors: dict[str, Any] = split_fused(model, wrapped, partial=True)
    changes: Changes = {}
    unused = {name for name in tensors if not model.ignores(name)}
    for path, param in parameters(model):
        pieces = tuple(piece for piece in pieces_of(model, path, param.shape) if piece.name in tensors)
        for piece in pieces:
            tensor = tensors[piece.name]
            if not jnp.issubdtype(param.dtype, jnp.floating) or path[-1] in ("scales", "outer"):
                raise InvalidArgumentError(f"{piece.name} is not held in floats. Use update_weights_from_disk.")
            if tensor.shape != piece.shape or not jnp.issubdtype(tensor.dtype, jnp.floating):
                raise InvalidArgumentError(
                    f"{piece.name} is {tensor.dtype}{list(tensor.shape)}, but must be float{list(piece.shape)}."
                )
            unused.discard(piece.name)
        if pieces:
            changes[path] = functools.partial(_assemble, pieces, [tensors[piece.name] for piece in pieces])
    embedding, head = (f"{model.tensor_names.get(module)}.weight" for module in ("embed", "head"))
    if model.config.tied_head and embedding in given and head in unused:
        if not np.array_equal(given[embedding], given[head], equal_nan=True):
            raise InvalidArgumentError(
                f"The served model ties its head to the embedding, but {head} differs from {embedding}. "
                "Pass only the embedding, or start a new engine."
            )
        unused.remove(head)
    if unused or not changes:
        raise InvalidArgumentError(f"The model has no tensor {min(unused)}." if unused else "No tensor is given.")
    return changes


def pairs_of(model: LayerStack, other: LayerStack) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors of `other`, which may be laid out for other devices than `model`."""
    _check_config(model, other)
    for path, param in parameters(other):
        values = np.asarray(_checked(".".join(map(str, path)), param.get_value()))
        pieces = {piece.name: piece for piece in pieces_of(other, path, param.shape) if path[-1] != "cache_scales"}
        yield from ((name, piece.view(values).reshape(piece.shape)) for name, piece in pieces.items())


def published(model: LayerStack, pairs: Any) -> Iterator[tuple[str, Any]]:
    """Under the checkpoint's names, as arrays of JAX or NumPy."""
    if not isinstance(pairs, Iterable):
        raise InvalidArgumentError(f"The weights are a {type(pairs).__name__}, but must be a module or named arrays.")
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(name := pair[0], str):
            raise InvalidArgumentError(f"The weights hold a {type(pair).__name__} where a (name, array) pair belongs.")
        array, name = _checked(name, pair[1]), model.respelled(name)
        parts = [(part.name, part.of(array[part.expert])) for part in unstacked(model, name, array.shape)]
        yield from parts or [(name, array)]


def _checked(name: str, array: Any) -> Any:
    if hasattr(array, "detach"):  # PyTorch's.
        return array.detach().float().cpu().numpy()
    if not isinstance(array, jax.Array | np.ndarray) or (isinstance(array, jax.Array) and array.is_deleted()):
        raise InvalidArgumentError(f"{name} is a {type(array).__name__}, but must be an array that was not donated.")
    return array


def _copy(value: Any, old: jax.Array, copy: bool = True) -> jax.Array:
    if value is old:  # From `Engine.model`, and left alone.
        return old
    own = value if isinstance(value, jax.Array) else np.array(value)  # On a CPU the device would alias it.
    return jax.device_put(own, old.sharding, may_alias=not copy).astype(old.dtype)


def _assemble(pieces: tuple[Piece, ...], tensors: list[LazyTensor], old: Any) -> jax.Array:
    everywhere = jax.NamedSharding(old.sharding.mesh, jax.P())
    arrays = jax.device_put([tensor.compute() for tensor in tensors], everywhere)
    places = tuple((piece.place, piece.by_columns) for piece in pieces)
    return jax.block_until_ready(_copy(_put(old, arrays, places), old, copy=False))


@functools.partial(jax.jit, static_argnums=2)
def _put(parameter: jax.Array, arrays: list[jax.Array], places: tuple[tuple[Any, bool], ...]) -> jax.Array:
    for array, (place, by_columns) in zip(arrays, places, strict=True):
        part = parameter[place]
        values = array.reshape(part.swapaxes(0, 1).shape).swapaxes(0, 1) if by_columns else array.reshape(part.shape)
        parameter = parameter.at[place].set(values.astype(parameter.dtype))
    return parameter
