"""Which rows were running when the process died, so that a row that kills it cannot do so for ever.

A file beside the output has a byte for each row. It is not synced: a process that dies loses no write, and a machine
that dies is no row's fault.
"""

import os
from pathlib import Path

import numpy as np

from jaxserve.jobs.errors import writing

_RUNNING, _ALONE = 0x40, 0x80
"""A byte's low bits count the deaths that the row was present at, and the next ones those that it was alone at."""
_DEATH, _LONE_DEATH, _COUNT = 0x01, 0x08, 0x07


class Attempts:
    """Only the holder of the output's lock may make one. A file with another `owner` is of an earlier job."""

    def __init__(self, output: Path, owner: str, wanted: bytearray, is_new: bool) -> None:
        self._path, self._start = output.with_name(f"{output.name}.job.running"), len(header := f"{owner}\n".encode())
        with writing(self._path):
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            stored = os.pread(self._file, len(header) + len(wanted), 0)
            stored = stored.removeprefix(header) if stored.startswith(header) and not is_new else b""
            rows = np.frombuffer(stored.ljust(len(wanted), b"\0"), np.uint8) * np.frombuffer(wanted, np.uint8)
            deaths = np.minimum((rows & _COUNT) + (rows & _RUNNING > 0), _COUNT)
            lone_deaths = np.minimum((rows // _LONE_DEATH & _COUNT) + (rows & _ALONE > 0), _COUNT)
            self._rows = bytearray(deaths * _DEATH + lone_deaths * _LONE_DEATH)
            os.pwrite(self._file, header + self._rows, 0)

    def deaths(self, position: int) -> int:
        return self._rows[position] & _COUNT

    def is_fatal(self, position: int) -> bool:
        """Once may be chance, such as a machine that was taken back."""
        return self._rows[position] // _LONE_DEATH & _COUNT >= 2

    def in_order(self, wanted: bytearray) -> list[bytearray]:
        """A row that was alone at one death goes last. If it went first, any kill soon after a start would blame it."""
        last = np.frombuffer(self._rows, np.uint8) // _LONE_DEATH & _COUNT == 1
        return [bytearray(np.frombuffer(wanted, np.uint8) * ~last), bytearray(last)] if last.any() else [wanted]

    def begin(self, position: int, alone: bool) -> None:
        self._write(position, self._rows[position] | _RUNNING | _ALONE * alone)

    def end(self, position: int) -> None:
        self._rows[position] = 0
        self._write(position, 0)

    def close(self, died: bool) -> None:
        """Unless the engine `died`, the rows that were running were stopped, and are not to blame."""
        try:
            with writing(self._path):
                if not died and any(self._rows):
                    os.pwrite(self._file, self._rows, self._start)
                elif not died:
                    self._path.unlink(missing_ok=True)
        finally:
            os.close(self._file)

    def _write(self, position: int, byte: int) -> None:
        with writing(self._path):
            os.pwrite(self._file, bytes([byte]), self._start + position)
