"""A new LoRA adapter, ready to train."""

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from jaxserve.checkpoint.lora.adapters import Adapter, sites_of
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.model import Origin


def init_lora(
    model: Decoder, rank: int = 16, targets: Iterable[str] | None = None, *, alpha: float | None = None, seed: int = 0
) -> Adapter:
    """An adapter that changes nothing yet, in float32. Its scale is `alpha / rank`, or 1.

    `targets` are the ends of module names, as in PEFT: `q_proj`, or `layers.3.mlp.down_proj`. By default, or as
    `all-linear`, it takes every projection of the layers, but for routers and routed experts.
    """
    if not isinstance(model, Decoder):
        raise InvalidArgumentError(f"model is a {type(model).__name__}, but must be a decoder from load_model.")
    if (
        type(rank) is not int
        or rank < 1
        or not (alpha is None or (isinstance(alpha, int | float) and 0 < alpha < math.inf))
    ):
        raise InvalidArgumentError(
            f"rank is {rank!r} and alpha is {alpha!r}, but both must be positive, and rank whole."
        )
    if type(seed) is not int or not 0 <= seed < 2**32:
        raise InvalidArgumentError(f"seed is {seed!r}, but must be an integer from 0 to 2**32 - 1.")
    if not isinstance(targets, Iterable | None):
        raise InvalidArgumentError(f"targets is {targets!r}, but must be a list of module names.")
    shapes = {
        model.name_in_transformers(name): site.shape for name, site in sites_of(model).items() if site.is_projection
    }
    targets = None if isinstance(targets, str) and targets == "all-linear" else targets
    ends = [targets] if isinstance(targets, str) else list(shapes if targets is None else targets)
    for end in ends or [""]:
        if not any(f".{name}".endswith(f".{end}") for name in shapes):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in shapes}))
            raise InvalidArgumentError(f"targets has {end!r}, which matches no projection. This model has {known}.")
    names = sorted(name for name in shapes if f".{name}".endswith(tuple(f".{end}" for end in ends)))
    modules = {}
    for name, key in zip(names, jax.random.split(jax.random.key(seed), len(names)), strict=True):
        outputs, inputs = shapes[name]
        a = jax.random.uniform(key, (rank, inputs), jnp.float32, -1, 1) / math.sqrt(inputs)
        modules[name] = {"A": a, "B": jnp.zeros((outputs, rank), jnp.float32)}
    return Adapter(
        modules,
        tuple((name, (alpha or rank) / rank) for name in names),
        Origin(source=model.origin.source and model.origin.source.name),
    )
