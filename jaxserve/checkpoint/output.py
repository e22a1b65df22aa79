"""A checkpoint's folder that appears whole or not at all."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from jaxserve.checkpoint.safetensors import INDEX, MANIFEST, SINGLE
from jaxserve.checkpoint.source import UNFINISHED
from jaxserve.disk import sync
from jaxserve.errors import InvalidArgumentError, gigabytes


class Output:
    """Entering claims the name, so that a refusal comes before any download. `writing` then fills the folder."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        overwrite: bool,
        source: Path | None = None,
        label: str = "--output",
        marker: str | None = None,
    ) -> None:
        """`label` is what the user knows the path as. With `marker`, only a folder with that file may be replaced."""
        self._marker = marker
        self._label, self._flag = label, "--overwrite" if label == "--output" else "overwrite=True"
        self._name, self._overwrite = os.fspath(path), overwrite
        if not self._name:
            raise InvalidArgumentError(f"{label} is empty. Name the folder to write.")
        self._folder = Path(os.path.realpath(os.path.expanduser(path)))
        if source is not None and source.resolve().is_relative_to(self._folder):
            raise InvalidArgumentError(
                f"{self._label} {self._name} holds the checkpoint being read. Choose another folder."
            )
        if os.path.ismount(self._folder):
            raise InvalidArgumentError(
                f"{self._label} {self._name} is a mount point, which cannot be replaced at once. Name a folder in it."
            )
        # Beside the output, since a rename cannot cross file systems.
        self._work = self._folder.with_name(f".{self._folder.name}{UNFINISHED}")
        self._new, self._old = self._work / "new", self._work / "old"

    def __enter__(self) -> Self:
        with self._errors(), contextlib.ExitStack() as stack:
            self._work.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((self._work / "lock").open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The system releases it if this process is killed.
            except BlockingIOError:
                raise InvalidArgumentError(
                    f"Another conversion is writing {self._name}. Wait for it, or choose another {self._label}."
                ) from None
            stack.callback(self._leave)
            self._tidy()
            self._check()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._errors():
            self._stack.close()

    @contextlib.contextmanager
    def writing(self, size: int) -> Iterator[Path]:
        """An empty folder with room for `size` bytes. It becomes the output if the block ends without an error."""
        with self._errors():
            if size > (free := shutil.disk_usage(self._work).free):
                raise InvalidArgumentError(
                    f"{self._label} {self._name} needs {gigabytes(size)} of disk, but {self._folder.parent} has "
                    f"{gigabytes(free)} free. Free some space, or choose a folder on a larger disk."
                )
            self._new.mkdir()
            yield self._new
            for path in (*self._new.rglob("*"), self._new):  # Else a power cut could keep the name and lose the data.
                sync(path)
            self._check()  # Again, since a write can take hours.
            if self._folder.exists():
                self._folder.rename(self._old)
            self._new.rename(self._folder)
            sync(self._folder.parent)

    def _check(self) -> None:
        if not self._folder.exists() or (self._folder.is_dir() and not any(self._folder.iterdir())):
            return
        has_weights = any((self._folder / file).is_file() for file in (MANIFEST, SINGLE, INDEX))
        is_model = has_weights and (self._folder / "config.json").is_file()
        if not (is_model if self._marker is None else (self._folder / self._marker).is_file()):
            raise InvalidArgumentError(
                f"{self._label} {self._name} exists and is not a checkpoint, so even {self._flag} does not replace it. "
                "Choose a new or empty folder."
            )
        if not self._overwrite:
            raise InvalidArgumentError(
                f"{self._label} {self._name} exists. Choose another folder, or pass {self._flag}."
            )

    def _tidy(self) -> None:
        """Ends a write from wherever it stopped, be it this process's or a killed one's."""
        if self._old.exists() and self._new.exists():  # Between the two renames.
            self._old.rename(self._folder)
        for folder in (self._old, self._new):
            if folder.exists():
                shutil.rmtree(folder)

    def _leave(self) -> None:
        self._tidy()
        shutil.rmtree(self._work, ignore_errors=True)  # NFS keeps a trace of the lock for as long as it is open.

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InvalidArgumentError(
                f"Writing {self._name} failed: {error}. Choose another {self._label}, in a writable folder with room."
            ) from error
