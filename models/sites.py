"""Named places inside a decoder, each with a row for each token, where values can be read or replaced."""

import difflib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxserve.errors import InvalidArgumentError

LOGITS = "logits"
FINAL = "final"
"""The last hidden state. It is no site for users, but `logits` are computed from it."""

type Sites = dict[str, jax.ShapeDtypeStruct]
"""Each one's value for one token."""
type Hook = Callable[[Array], Any]
"""From a site's value to the one that replaces it, or to a pair of that and an array for the caller."""
type Records = dict[str, Array]


@dataclass(frozen=True)
class Taps:
    """What one run does at the sites."""

    changes: Mapping[str, Callable[[Array], tuple[Array, Records]]] = field(default_factory=dict)
    captured: Collection[str] = ()

    def touches(self, prefix: str) -> bool:
        return any(site.startswith(prefix) for site in (*self.changes, *self.captured))

    def at(self, site: str, value: Array, records: Records) -> Array:
        """The value to go on with. What is to be returned is added to `records`."""
        if site in self.changes:
            value, returned = self.changes[site](value)
            records |= returned
        if site in self.captured:
            records[site] = value
        return value


def run_hook(site: str, hook: Hook, value: Array) -> tuple[Array, Array | None]:
    """The new value, in the old one's type, and what the hook returns for the caller."""
    result = hook(value)
    new, returned = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if getattr(new, "shape", None) != value.shape:
        found = f"an array of shape {new.shape}" if hasattr(new, "shape") else f"a {type(new).__name__}"
        raise InvalidArgumentError(
            f"The hook at {site} gave {found} for one of shape {value.shape}. It must return an array like the one it "
            "takes, or a pair of that and an array for the caller."
        )
    if returned is not None and not hasattr(returned, "shape"):
        raise InvalidArgumentError(f"The hook at {site} gave the caller a {type(returned).__name__}, not one array.")
    return jnp.asarray(new, value.dtype), None if returned is None else jnp.asarray(returned)


def check_hooks(hooks: object, sites: Sites) -> dict[str, Hook]:
    if not isinstance(hooks, Mapping) or not all(map(callable, hooks.values())):
        raise InvalidArgumentError("hooks must be a dict from the name of a site to a function.")
    return {site: hooks[site] for site in check_sites("hooks", list(hooks), sites)}


def check_sites(option: str, names: object, sites: Sites) -> list[str]:
    if not isinstance(names, list | tuple):
        raise InvalidArgumentError(f"{option} is {names!r}, but must be a list of sites, as model.sites names them.")
    for name in names:
        if not isinstance(name, str) or name not in sites:
            near = "".join(f"Did you mean {each}? " for each in difflib.get_close_matches(str(name)[:100], sites, 1))
            raise InvalidArgumentError(f"{option} has {name!r}, which is no site of this model. {near}See model.sites.")
    return list(dict.fromkeys(names))
