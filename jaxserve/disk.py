"""Makes writes survive a power cut."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """Flushes a file's content, or a folder's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
