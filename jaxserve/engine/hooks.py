"""Users' functions as parts of the served step.

A hook is traced once, when it is loaded, and for a single token. So nothing that happens to the function later changes
it, and it cannot mix one request's values into another's. The arrays that it closes over become arguments of the step.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxserve.api import checks
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.sites import Hook, Records, Sites, Taps, check_hooks, run_hook
from jaxserve.sharding.mesh import Layout


class Traced(NamedTuple):
    jaxpr: Any
    arrays: list[jax.ShapeDtypeStruct]
    returns: jax.ShapeDtypeStruct | None
    """What it gives the caller for one token."""

    def apply(self, arrays: Sequence[Array], value: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.jaxpr, arrays, value)


@dataclass(frozen=True)
class HookCode:
    """What a set of hooks computes, apart from its arrays' values. Equal ones share their programs."""

    digest: str
    at: Mapping[str, Traced] = field(compare=False, repr=False)

    def run(
        self, site: str, arrays: Mapping[str, Sequence[Array]], value: Array, own: Bool[Array, "groups rows"]
    ) -> Any:
        """`value` with the hook's result in its `own` rows, and what the hook returns for the caller."""
        new, *returned = jax.vmap(jax.vmap(self.at[site].apply, (None, 0)), (None, 0))(arrays[site], value)
        return jnp.where(own.reshape(*own.shape, *[1] * (value.ndim - 2)), new, value), next(iter(returned), None)


@dataclass(eq=False)
class LoadedHooks:
    """Requests hold this, so they finish with it whatever becomes of its name."""

    code: HookCode
    arrays: dict[str, list[Array]]
    digest: bytes
    """Of the code and the arrays."""


def result_key(number: int, site: str) -> str:
    """Under which a step records what its set of hooks with this number returns."""
    return f"{number} {site}"


def step_taps(codes: Sequence[HookCode], arrays: Sequence[Any], numbers: Array | None, captured: Sequence[str]) -> Taps:
    """`numbers` has each token's set of hooks, or -1."""

    def change(site: str) -> Any:
        def apply(value: Array) -> tuple[Array, Records]:
            records: Records = {}
            for number, code in enumerate(codes):
                if site in code.at:
                    value, returned = code.run(site, arrays[number], value, jnp.asarray(numbers) == number)
                    records |= {} if returned is None else {result_key(number, site): returned}
            return value, records

        return apply

    return Taps({site: change(site) for code in codes for site in code.at}, captured)


class Hooks:
    """By name. Any thread may call it."""

    def __init__(self, sites: Sites) -> None:
        self._sites, self._loaded = sites, dict[str, LoadedHooks]()

    @property
    def names(self) -> list[str]:
        return sorted(self._loaded)

    def __getitem__(self, name: object) -> LoadedHooks:
        if not isinstance(name, str) or (loaded := self._loaded.get(name)) is None:
            raise checks.refuse("hooks", name, f"a name given to load_hooks ({', '.join(self.names) or 'none is'})")
        return loaded

    def load(self, name: object, hooks: object, layout: Layout) -> None:
        if not isinstance(name, str) or not name:
            raise checks.refuse("name", name, "a string that is not empty")
        if not (functions := check_hooks(hooks, self._sites)):
            raise InvalidArgumentError("hooks is empty. Name at least one site.")
        code, values, traced, arrays = hashlib.sha256(), hashlib.sha256(), {}, {}
        for site in sorted(functions):
            traced[site], constants, text = _trace(site, functions[site], self._sites[site])
            code.update(f"{site}\n{text}".encode())
            for constant in constants:
                values.update(constant.tobytes())
            arrays[site] = jax.device_put(constants, layout.sharding())
        self._loaded[name] = LoadedHooks(HookCode(code.hexdigest(), traced), arrays, code.digest() + values.digest())

    def unload(self, name: object) -> None:
        if not isinstance(name, str) or self._loaded.pop(name, None) is None:
            raise checks.refuse(
                "name", name, f"one that was given to load_hooks ({', '.join(self.names) or 'none is'})"
            )


def _trace(site: str, hook: Hook, like: jax.ShapeDtypeStruct) -> tuple[Traced, list[np.ndarray], str]:
    """Also copies of the arrays that it closes over, and the text of what it compiles to."""
    try:
        closed = jax.make_jaxpr(lambda value: [each for each in run_hook(site, hook, value) if each is not None])(like)
        constants = [np.array(each) for each in closed.consts]
    except InvalidArgumentError:
        raise
    except Exception as error:  # It is the user's code.
        raise InvalidArgumentError(
            f"The hook at {site} cannot be traced by JAX for one token's {like.dtype}{list(like.shape)}: {error}"
        ) from error
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (*constants, *closed.out_avals[1:])]
    traced = Traced(closed.jaxpr, types[: len(constants)], next(iter(types[len(constants) :]), None))
    text = jax.jit(traced.apply, keep_unused=True).lower(traced.arrays, like).as_text()
    if closed.effects or "callback" in text:
        raise InvalidArgumentError(f"The hook at {site} calls back into Python. Return what you want to see instead.")
    return traced, constants, text
