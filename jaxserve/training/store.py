"""A training run's state on disk, through Orbax.

A folder named for the step holds `state`, the leaves of the trained parameters and then the optimizer's, and `run`, a
JSON object with `format_version`, each leaf's type, each step's loss and, from format 2 on, the run's `identity`.
"""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from jaxserve.errors import CheckpointError
from jaxserve.training.identity import Identity

FORMAT_VERSION = 2


class Store:
    """Keeps the latest step, which appears whole or not at all."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser().resolve()
        options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
        with self._errors("opened"):
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    def read_run(self, fresh: Any) -> tuple[Identity, list[float]]:
        """The identity and the losses of the saved run, whose state must have the types of `fresh`. Empty if none."""
        if (step := self._manager.latest_step()) is None:
            return Identity(), []
        leaves = jax.tree.leaves(fresh)
        with self._errors("read"):
            run = self._manager.restore(step, args=ocp.args.Composite(run=ocp.args.JsonRestore()))["run"]
            if run["format_version"] == 1:
                run |= {"format_version": 2, "identity": {"batches": [None] * len(run["losses"])}}
            if run["format_version"] != FORMAT_VERSION:
                raise CheckpointError(
                    f"{self._folder} has format version {run['format_version']}, and this jaxserve reads up to "
                    f"{FORMAT_VERSION}. Upgrade jaxserve."
                )
            for saved, given in itertools.zip_longest(run["leaves"], _types(leaves), fillvalue="nothing"):
                if saved != given:
                    raise CheckpointError(
                        f"{self._folder} is from a run with other params or another optimizer: it has {saved} where "
                        f"this one has {given}. Choose another checkpoint_dir."
                    )
            return Identity(**run["identity"]), run["losses"]

    def restore(self, like: Any) -> Any:
        """The saved state, placed as `like` is."""
        leaves, structure = jax.tree.flatten(like)
        with self._errors("read"):
            items = ocp.args.Composite(state=ocp.args.StandardRestore(leaves))
            return jax.tree.unflatten(
                structure, self._manager.restore(self._manager.latest_step(), args=items)["state"]
            )

    def save(self, state: Any, losses: list[float], identity: Identity) -> None:
        if len(losses) == self._manager.latest_step():
            return
        leaves = jax.tree.leaves(state)
        run = {"format_version": FORMAT_VERSION, "leaves": _types(leaves), "losses": losses}
        run["identity"] = dataclasses.asdict(identity)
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
