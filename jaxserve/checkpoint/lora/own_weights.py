"""The parts of an adapter that replace whole weights: the embeddings, the head, the stream's norms and the tower.

No slot could hold them at a fair cost, so they are merged into copies of those weights.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxserve.checkpoint.lora.adapters import Adapter, check_factors, row_gains
from jaxserve.checkpoint.mapping.names import Piece, pieces_of
from jaxserve.errors import CheckpointError
from jaxserve.kernels.matmul import einsum32
from jaxserve.models.layers.decoder import EMBED, HEAD, Decoder, OwnWeights, Path
from jaxserve.models.layers.params import NonTrainable, parameters


def split(model: Decoder, adapter: Adapter) -> tuple[Adapter, OwnWeights]:
    """What is left for the slots, and the weights that the rest makes. It is differentiable."""
    places, scales = _places(model), dict(adapter.scales)
    weights: dict[Path, Any] = {path: param.get_value() for path, param in parameters(model)}
    weights.setdefault(HEAD, weights[EMBED])
    own: OwnWeights = {}

    def change(name: str, leaf: str, make: Any, *arguments: Any) -> None:
        for path, piece in places[model.respelled(f"{name}.{leaf}")]:
            whole = own.get(path, weights[path])
            new = make(name, whole[piece.place].reshape(piece.shape), *arguments)
            own[path] = whole.at[piece.place].set(new.astype(whole.dtype).reshape(whole[piece.place].shape))

    left, modules = {}, {}
    for name, module in adapter.modules.items():
        if any(model.respelled(f"{name}.{leaf}") in places for leaf in ("weight", "bias")):
            modules[name] = module
        elif not model.ignores(model.respelled(f"{name}.weight")):  # Such as a tower that is not served.
            left[name] = module
    for name, module in modules.items():
        if "base" in module:
            change(name, "weight", _saved, module["base"])
    if model.config.tied_head and own.keys() & {EMBED, HEAD}:  # PEFT loads these into the model, where they are one.
        own[EMBED] = own[HEAD] = own[EMBED if EMBED in own else HEAD]
    for name, module in modules.items():
        for leaf in module.keys() & {"weight", "bias"}:
            change(name, leaf, _saved, module[leaf])
        if "A" in module:
            by_columns = places[model.respelled(f"{name}.weight")][0][0] == EMBED
            change(name, "weight", _merged, module, scales[name], by_columns)
    return replace(adapter, modules=left, scales=tuple(each for each in adapter.scales if each[0] in left)), own


class _Places(dict[str, list[tuple[Path, Piece]]]):
    """By the checkpoint's name for a tensor."""

    def __missing__(self, name: str) -> Any:
        raise CheckpointError(f"The adapter holds {name}, which this model does not have.")


def _places(model: Decoder) -> _Places:
    places = _Places()
    for path, piece in _pieces(model):
        places.setdefault(piece.name, []).append((path, piece))
    return places


def _pieces(model: Decoder) -> Iterator[tuple[Path, Piece]]:
    norms = model.stream_norms
    for path, param in parameters(model):
        outer = path in (EMBED, HEAD) or (path[0] == "vision" and not isinstance(param, NonTrainable))
        if outer or path in norms:
            yield from ((path, piece) for piece in pieces_of(model, path, param.shape))
    if model.head is None and not model.headless:
        yield HEAD, Piece(f"{model.tensor_names['head']}.weight", model.embed.weight.shape, ())


def _saved(name: str, old: Array, new: Any) -> Array:
    if new.size != old.size or len(new) != len(old):
        raise CheckpointError(
            f"The adapter's {name} has shape {list(new.shape)}, but the model's has {list(old.shape)}. If it was "
            "trained with added tokens, merge it into its model with PEFT."
        )
    return jnp.asarray(new)


def _merged(name: str, weight: Array, module: Mapping[str, Any], scale: float, by_columns: bool) -> Array:
    """An embedding's table is `by_columns`: `[inputs, outputs]`."""
    check_factors(name, module, weight.shape[::-1] if by_columns else weight.shape)
    return _with_product(weight, module, scale, by_columns)


@jax.jit(static_argnums=3)
def _with_product(weight: Array, module: Mapping[str, Any], scale: float, by_columns: bool) -> Array:
    a, b = (jnp.asarray(module[key], jnp.float32) for key in "AB")
    matrix = (weight.T if by_columns else weight) + einsum32("or,ri->oi", b * scale, a)
    matrix = matrix * row_gains(matrix, module["magnitude"])[:, None] if "magnitude" in module else matrix
    return (matrix.T if by_columns else matrix).astype(weight.dtype)
