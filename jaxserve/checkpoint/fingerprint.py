"""Names the content of a local checkpoint: every byte of the files that decide what it answers."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from jaxserve.checkpoint.io.source import Source
from jaxserve.checkpoint.sentence_modules import read_modules
from jaxserve.errors import CheckpointError
from jaxserve.sharding.hosts import Hosts

# Jobs store fingerprints, so a change to these two, or to the arithmetic below, is a new format of their records.
_SETTINGS = (
    *("*config.json", "config_*.json", "modules.json", "special_tokens_map.json", "chat_template.*"),
    *("tokenizer.json", "tokenizer.model", "tiktoken.model", "jaxserve.json", "*.index.json"),
)
_BLOCK = 64 << 20
_READ = 1 << 20  # Small enough to be hashed from the processor's cache.
_THREADS = 4


class LocalFiles:
    """The files of a folder or a GGUF file, as they were before any was read. A hub id has none."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self._used = self._settings()
        weights = [*self.path.glob("*"), *self.path.glob("orbax/**/*")] if os.path.isdir(self.path) else []
        self._stamps = {file: _stamp(file) for file in (*self._used, *weights)}

    def _settings(self) -> list[Path]:
        if not os.path.isdir(self.path):
            return gguf_parts(self.path) if os.path.isfile(self.path) else []
        patterns = list(_SETTINGS)
        with contextlib.suppress(CheckpointError):  # Whatever needs the modules reports it.
            modules = read_modules(Source(str(self.path), self.path)) or ()
            patterns += [f"{module.folder}/*" for module in modules if module.folder != "."]
        return sorted({file for pattern in patterns for file in self.path.glob(pattern) if file.is_file()})

    def uses(self, weights: Iterable[Path]) -> None:
        """Adds files of weights, or folders of them."""
        paths = {path.absolute() for path in weights}
        files = {file for path in paths for file in (path, *path.glob("**/*")) if not file.is_dir()}
        self._used += sorted(files - set(self._used))

    def check_unchanged(self) -> None:
        for file in sorted({*self._used, *self._settings()}):
            if _stamp(file) != self._stamps.get(file):
                raise CheckpointError(
                    f"{file} changed after loading began, so the model could be a mix of two. Load it again once "
                    "nothing writes to it."
                )

    @contextlib.contextmanager
    def hashing(self, hosts: Hosts) -> Iterator[Callable[[], str]]:
        """Hashes on threads of its own while the body loads, and yields a function that waits for the result.

        Each host takes its share of the blocks. Their hashes are added up, so the result is the same for any number.
        """
        sizes = [stamp[1] if (stamp := self._stamps.get(file)) else 0 for file in self._used]
        blocks = [(number, start) for number, size in enumerate(sizes) for start in range(0, size, _BLOCK)]
        abandoned = threading.Event()

        def hash_block(number: int, start: int) -> int:
            digest, buffer = xxhash.xxh3_128(b"%d %d " % (number, start)), memoryview(bytearray(_READ))
            try:
                with self._used[number].open("rb") as file:
                    file.seek(start)
                    for _ in range(_BLOCK // _READ):
                        if abandoned.is_set() or not (count := file.readinto(buffer)):
                            break
                        digest.update(buffer[:count])
            except OSError as error:
                raise CheckpointError(f"{self._used[number]} cannot be read: {error.strerror}.") from None
            return digest.intdigest()

        def result() -> str:
            own = sum(share.result() for share in shares)
            return f"xxh3 {sum(map(int, hosts.exchange(str(own)))) % 2**128:032x}"

        with ThreadPoolExecutor(_THREADS, "jaxserve-hash") as threads:
            shares = [threads.submit(hash_block, *block) for block in blocks[hosts.rank :: hosts.count]]
            try:
                yield result
            finally:
                abandoned.set()


def gguf_parts(path: Path) -> list[Path]:
    if split := re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", path.name):
        return [path.with_name(f"{split[1]}{part:05}{split[2]}") for part in range(1, int(split[3]) + 1)]
    return [path]


def _stamp(file: Path) -> tuple[str, int, int] | None:
    """Not the inode, which some mounted stores number anew."""
    with contextlib.suppress(OSError):
        status = file.stat()
        return os.path.realpath(file), status.st_size, status.st_mtime_ns
    return None
