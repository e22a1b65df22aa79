"""Why a whole job cannot go on. A fault in one row is an error row instead."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from jaxserve.errors import JaxserveError


class JobError(JaxserveError, ValueError):
    """The input cannot be read, or the output belongs to another job or another runner."""


class StorageError(JaxserveError, OSError):
    """The output cannot be written, as on a full disk. The job resumes once it can."""


class JobStoppedError(Exception):
    """`stop` was set while the files were being read."""


@contextmanager
def writing(path: os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"{path} cannot be written: {error.strerror}. The rows that it holds are kept. Free some space or repair "
            "the disk, then run the job again to resume."
        ) from error
