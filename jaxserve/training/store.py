"""A training run's state on disk, through Orbax.

A folder named for the step holds `state`, the leaves of the trained parameters and then the optimizer's, and `run`, a
JSON object with `format_version`, each leaf's type and each step's loss.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from jaxserve.errors import CheckpointError

FORMAT_VERSION = 1


class Store:
    """Keeps the latest step, which appears whole or not at all."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser().resolve()
        options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
        with self._errors("opened"):
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    def restore(self, fresh: Any) -> tuple[Any, list[float]]:
        """The saved state, placed as `fresh` is, and its losses. If nothing is saved, `fresh` and none."""
        if (step := self._manager.latest_step()) is None:
            return fresh, []
        leaves, structure = jax.tree.flatten(fresh)
        with self._errors("read"):
            run = self._manager.restore(step, args=ocp.args.Composite(run=ocp.args.JsonRestore()))["run"]
            if run["format_version"] != FORMAT_VERSION:
                raise CheckpointError(
                    f"{self._folder} has format version {run['format_version']}, and this jaxserve reads "
                    f"{FORMAT_VERSION}. Upgrade jaxserve."
                )
            for saved, given in itertools.zip_longest(run["leaves"], _types(leaves), fillvalue="nothing"):
                if saved != given:
                    raise CheckpointError(
                        f"{self._folder} is from a run with other params or another optimizer: it has {saved} where "
                        f"this one has {given}. Choose another checkpoint_dir."
                    )
            restored = self._manager.restore(step, args=ocp.args.Composite(state=ocp.args.StandardRestore(leaves)))
            return jax.tree.unflatten(structure, restored["state"]), run["losses"]

    def save(self, state: Any, losses: list[float]) -> None:
        if len(losses) == self._manager.latest_step():
            return
        leaves = jax.tree.leaves(state)
        run = {"format_version": FORMAT_VERSION, "leaves": _types(leaves), "losses": losses}
        with self._errors("written"):
            items = ocp.args.Composite(state=ocp.args.StandardSave(leaves), run=ocp.args.JsonSave(run))
            self._manager.save(len(losses), args=items)

    def close(self) -> None:
        self._manager.close()

    @contextlib.contextmanager
    def _errors(self, done: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds, the plain one among them.
            raise CheckpointError(
                f"The training state in {self._folder} cannot be {done}: {error!r}. Choose another checkpoint_dir."
            ) from error


def _types(leaves: list[jax.Array]) -> list[str]:
    return [f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves]
