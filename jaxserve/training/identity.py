"""What a training run depends on, so that a saved state is resumed only by the run that it belongs to."""

import dataclasses
import enum
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxserve.errors import CheckpointError

_REPLAYED_STEPS = 5
_PLAIN = (int, float, complex, str, np.dtype, np.generic, enum.Enum, type(None))


@dataclass
class Identity:
    """Digests. A None was never recorded: format 1 had none of these."""

    params: str | None = None
    frozen: str | None = None
    optimizer: str | None = None
    optimizer_numbers: list[str] = dataclasses.field(default_factory=list)
    """Its learning rate and other constants, to say which has changed."""
    loss: str | None = None
    loss_input: str | None = None
    """The types of the batch that the loss was traced for."""
    libraries: str | None = None
    """What traced those two. Other versions may trace the same function to another program."""
    batches: list[str | None] = dataclasses.field(default_factory=list)


class ResumeGuard:
    """Follows a call step by step. It records `identity`, and refuses what differs from the `saved` one."""

    def __init__(
        self,
        folder: object,
        saved: Identity,
        loss: Callable[..., Any],
        optimizer: Any,
        params: Any,
        trained: Any,
        frozen: Any,
        memory: Any,
    ) -> None:
        self._folder, self._saved, self._loss, self._inputs = folder, saved, loss, (params, frozen)
        program = _Program(lambda values: optimizer.update(values, optimizer.init(values), values), trained)
        self.identity = own = Identity(
            _digest((params, memory) if memory else params),
            _digest(frozen),
            program.digest,
            sorted(program.numbers),
            libraries=_libraries(),
        )
        self._same_libraries = saved.libraries == own.libraries
        self._replays = not self._same_libraries
        narrow = any(getattr(leaf, "dtype", None) in ("bfloat16", "float16") for leaf in jax.tree.leaves(self._inputs))
        self._tolerance = 5e-3 if narrow else 2e-5

        differences = []
        if saved.params not in (None, own.params):
            differences.append(f"other values of params{' or memory' * (memory is not None)} at its start")
        if saved.frozen not in (None, own.frozen):
            differences.append("another model, or other values, as frozen")
        gone = sorted(set(saved.optimizer_numbers) - program.numbers)
        new = sorted(program.numbers - set(saved.optimizer_numbers))
        if gone and new:
            differences.append(
                f"another learning rate or optimizer (it has {', '.join(gone)} where this one has {', '.join(new)})"
            )
        elif self._same_libraries and saved.optimizer != own.optimizer:
            differences.append("another optimizer, learning rate or schedule")
        if differences:
            raise self._refusal(" and ".join(differences))

    def see(self, step: int, batch: Any) -> None:
        """A done step's batch may be None, which is taken on trust."""
        saved, own = self._saved, self.identity
        done = step <= len(saved.batches)
        before = saved.batches[step - 1] if done else None
        own.batches.append(before if done and batch is None else _digest(batch))
        if before not in (None, own.batches[-1]):
            raise self._refusal(f"other batches (batch {step} is the first that differs)")
        if done and batch is None:
            self._replays = False
            if saved.loss_input != _types(batch):
                return
        if own.loss is None:
            self._see_loss(batch)

    def replays(self, step: int) -> bool:
        """Whether this done step must run again, since its programs cannot be compared with the saved run's."""
        return self._replays and step <= _REPLAYED_STEPS

    def check_replay(self, step: int, value: float, saved: float) -> None:
        if not abs(value - saved) <= self._tolerance * max(abs(saved), 1e-2):
            suspects = (
                "another loss, model or first batch" if step == 1 else "another learning rate, optimizer or batch"
            )
            raise self._refusal(f"{suspects} (its loss at step {step} was {saved:.6g}, and this one's is {value:.6g})")

    def record(self) -> Identity:
        """If no batch had the types that the saved loss was traced for, that record stays."""
        saved = self._saved
        if self.identity.loss is None and self._same_libraries:
            return dataclasses.replace(self.identity, loss=saved.loss, loss_input=saved.loss_input)
        return self.identity

    def _see_loss(self, batch: Any) -> None:
        saved, own = self._saved, self.identity
        compares = self._same_libraries and saved.loss is not None
        if compares and saved.loss_input != _types(batch):
            return
        own.loss, own.loss_input = _Program(self._loss, *self._inputs, batch).digest, _types(batch)
        if compares and saved.loss != own.loss:
            raise self._refusal("another loss function, or other settings of the model or adapter in it")

    def _refusal(self, difference: str) -> CheckpointError:
        return CheckpointError(
            f"{self._folder} is from a run with {difference}. Repeat that run's call to resume it, or choose another "
            "checkpoint_dir."
        )


class _Program:
    """What a function computes for arguments of these types, whatever its name or its place in a file."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.numbers: set[str] = set()
        self._described: dict[int, str] = {}  # Layers share a jaxpr.
        self.digest = self._jaxpr(jax.make_jaxpr(function)(*arguments))

    def _jaxpr(self, jaxpr: Any) -> str:
        if id(jaxpr) not in self._described:
            names: dict[Any, int] = {}

            def name(atom: Any) -> object:
                return self._constant(atom.val) if isinstance(atom, Literal) else names.setdefault(atom, len(names))

            lines: list[object] = [*map(self._constant, jaxpr.consts), *map(name, (*jaxpr.constvars, *jaxpr.invars))]
            for each in jaxpr.eqns:
                settings = {key: self._setting(each.params[key]) for key in sorted(each.params) if key != "name"}
                lines.append((each.primitive.name, settings, *map(name, (*each.invars, *each.outvars))))
            self._described[id(jaxpr)] = _hash(repr([*lines, *map(name, jaxpr.outvars)]).encode())
        return self._described[id(jaxpr)]

    def _setting(self, value: Any) -> object:
        """Functions and placements are left out."""
        if hasattr(value, "eqns"):
            return self._jaxpr(value)
        if isinstance(value, tuple | list):
            return [self._setting(each) for each in value]
        return repr(value) if isinstance(value, _PLAIN) else None

    def _constant(self, value: Any) -> str:
        if (array := _on_host(value)).ndim == 0 and array.dtype.kind == "f":
            self.numbers.add(f"{abs(array):.6g}")
        return _array_digest(array)


def _digest(tree: Any) -> str:
    """Of every byte of every leaf, and of their places."""
    paths, leaves = _flatten(tree)
    with ThreadPoolExecutor(4, "jaxserve-hash") as threads:
        return _hash(repr([paths, *threads.map(_array_digest, leaves)]).encode())


def _types(tree: Any) -> str:
    paths, leaves = _flatten(tree)
    return _hash(repr([paths, *((array.dtype.name, array.shape) for array in map(_on_host, leaves))]).encode())


def _flatten(tree: Any) -> tuple[list[str], list[Any]]:
    """A path has its keys and indices, but no attributes' names, which a library may change."""
    pairs = jax.tree.leaves_with_path(tree)
    keys = ([key for key in path if not isinstance(key, jax.tree_util.GetAttrKey)] for path, _ in pairs)
    return [jax.tree_util.keystr(tuple(path), simple=True, separator="/") for path in keys], [leaf for _, leaf in pairs]


def _on_host(value: Any) -> np.ndarray:
    """As a jitted function would receive it."""
    if isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        value = jax.device_put(value, may_alias=False)  # An array keeps its copy on the host for as long as it lives.
    array = np.asarray(value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _array_digest(value: Any) -> str:
    array = _on_host(value)
    return f"{array.dtype}{array.shape}{_hash(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)}"


def _hash(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _libraries() -> str:
    root = Path(__file__).parents[1]
    files = sorted(
        file for part in ("checkpoint", "kernels", "models", "training") for file in (root / part).rglob("*.py")
    )
    versions = [f"{name} {version(name)}" for name in ("jax", "flax", "optax")]
    return ", ".join([*versions, f"jaxserve {_hash(b''.join(map(Path.read_bytes, files)))}", jax.default_backend()])
