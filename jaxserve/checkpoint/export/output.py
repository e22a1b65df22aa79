"""A checkpoint's folder that appears whole or not at all, and takes the place only of a checkpoint's files."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Self

from jaxserve.checkpoint.io.file_names import INDEX, MANIFEST, ORBAX_FOLDER, SINGLE
from jaxserve.checkpoint.io.source import UNFINISHED
from jaxserve.disk import sync
from jaxserve.errors import InvalidArgumentError, gigabytes

_SHARDS = "model-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].safetensors"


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
        self._marker, self._last = marker, marker or "config.json"
        self._label, self._flag = label, "--overwrite" if label == "--output" else "overwrite=True"
        self._name, self._overwrite = os.fspath(path), overwrite
        if not self._name:
            raise InvalidArgumentError(f"{label} is empty. Name the folder to write.")
        self._folder = Path(os.path.realpath(os.path.expanduser(path)))
        if source is not None and source.resolve() == self._folder:
            raise InvalidArgumentError(
                f"{self._label} {self._name} holds the checkpoint being read. Choose another folder."
            )
        if os.path.ismount(self._folder):
            raise InvalidArgumentError(
                f"{self._label} {self._name} is a mount point, which cannot be replaced at once. Name a folder in it."
            )
        # Beside the output, since a rename cannot cross file systems.
        self._work = self._folder.with_name(f".{self._folder.name}{UNFINISHED}")
        # The new files' folder changes its name as it goes, so that a later process knows how far a killed one came.
        self._new, self._whole, self._moving = (self._work / name for name in ("new", "whole", "moving"))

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
    def writing(self, size: int, reads: Collection[Path] = (), names: Collection[str] = ()) -> Iterator[Path]:
        """An empty folder with room for `size` bytes. Its files go to the output if the block ends without an error.

        `reads` must survive the write. `names` are those of its files that are known already, for an early refusal.
        """
        with self._errors():
            if size > (free := shutil.disk_usage(self._work).free):
                raise InvalidArgumentError(
                    f"{self._label} {self._name} needs {gigabytes(size)} of disk, but {self._folder.parent} has "
                    f"{gigabytes(free)} free. Free some space, or choose a folder on a larger disk."
                )
            self._check_places(names, reads)
            self._new.mkdir()
            yield self._new
            for path in (*self._new.rglob("*"), self._new):  # Else a power cut could keep the name and lose the data.
                sync(path)
            self._check()  # Again, since a write can take hours.
            self._check_places(_files_in(self._new), reads)
            if self._folder.exists() and any(self._folder.iterdir()):
                self._new.rename(self._whole)
                sync(self._work)
                self._tidy()
            else:
                self._new.rename(self._folder)
                sync(self._folder.parent)

    def holds(self, file: str) -> bool:
        return (self._folder / file).is_file()

    def matching(self, pattern: str) -> list[str]:
        return sorted(path.relative_to(self._folder).as_posix() for path in self._folder.glob(pattern))

    def refuse(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self._label} {self._name} {problem}")

    def _old_weights(self) -> list[Path]:
        """In either format, since what stayed of them could be read in place of the new ones. The manifest is last."""
        if self._marker is not None:
            return []
        names = (SINGLE, INDEX, *((ORBAX_FOLDER, MANIFEST) if self.holds(MANIFEST) else ()))
        paths = (*self._folder.glob(_SHARDS), *(self._folder / name for name in names))
        return [path for path in paths if os.path.lexists(path)]

    def _check_places(self, names: Iterable[str], reads: Iterable[Path]) -> None:
        replaced = set(self._old_weights())
        for name in names:
            place, top = self._folder / name, self._folder / Path(name).parts[0]
            if top in replaced:
                continue
            parents = [self._folder / parent for parent in Path(name).parents[:-1]]
            blocking = [p for p in parents if p.is_symlink() or p.is_file() or (p.name == ORBAX_FOLDER and p.exists())]
            if blocking or (place.is_dir() and not place.is_symlink()):
                raise self.refuse(
                    f"holds {[*blocking, place][0].relative_to(self._folder)}, which is in the way of the new {name}. "
                    "Move it, or choose another folder."
                )
            replaced.add(place)
        for read in reads:
            if lost := next((step for step in _steps_to(read.absolute()) if step in replaced), None):
                raise self.refuse(
                    f"holds the checkpoint being read: {read} leads to {lost}, which would be replaced. "
                    "Choose another folder."
                )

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
        if self._whole.exists() and self._folder.is_dir():
            # No library loads a folder without this file, so it goes first and comes last.
            for path in (self._folder / self._last, *self._old_weights()):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
            sync(self._folder)
            self._whole.rename(self._moving)
            sync(self._work)
        if self._moving.exists() and self._folder.is_dir():
            names = sorted(_files_in(self._moving), key=lambda name: name == self._last)
            for name in names:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self._moving / name).replace(self._folder / name)
            for folder in {parent for name in names for parent in Path(name).parents}:
                sync(self._folder / folder)
        for folder in (self._new, self._whole, self._moving):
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


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _steps_to(path: Path) -> Iterator[Path]:
    """Every entry that opening an existing file passes through, with each link on the way and what it names."""
    folder = Path(path.anchor)
    for part in path.parts[1:]:
        step = folder.parent if part == ".." else folder / part
        yield step
        if step.is_symlink():
            yield from _steps_to(folder / step.readlink())
        folder = step.resolve()
