"""Where a checkpoint's files come from: a folder, or one commit of a hub repository."""

import errno
import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from jaxserve.errors import CheckpointError, gigabytes

logger = logging.getLogger(__name__)

UNFINISHED = ".jaxserve-partial"
"""Ends the name of the folder within which a checkpoint is written."""
_HUB_TIMEOUT = 10
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


class Source:
    """A folder. `HubSource` is a folder that fills on demand."""

    commit: str | None = None
    is_gguf = False

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def files(self, subfolder: str = ".") -> list[str]:
        """The files that lie directly in `subfolder`, by their names in the checkpoint."""
        paths = (self.folder / subfolder).glob("*")
        return sorted(path.relative_to(self.folder).as_posix() for path in paths if path.is_file())

    def fetch(self, files: Iterable[str]) -> list[Path]:
        """Local paths of files that must exist."""
        files = list(files)
        self.require(files)
        self._download([file for file in files if not (self.folder / file).is_file()])
        return [self.folder / file for file in files]

    def require(self, files: Iterable[str]) -> None:
        if missing := [file for file in files if not self.has(file)]:
            raise CheckpointError(f"{self.name} has no {', '.join(missing)}. {_remedy(missing[0], self.files())}")

    def size(self, file: str) -> int:
        return (self.folder / file).stat().st_size

    def read(self, file: str, start: int, count: int) -> bytes:
        """Some of a file's bytes, without downloading the rest."""
        with (self.folder / file).open("rb") as stream:
            stream.seek(start)
            return stream.read(count)

    def read_json(self, file: str) -> dict[str, Any]:
        [path] = self.fetch([file])
        try:
            value = json.loads(path.read_bytes())  # From bytes, so that a byte-order mark and UTF-16 are understood.
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(
                f"{path} cannot be read as JSON: {error}. Correct it, or download it again."
            ) from None
        if not isinstance(value, dict):
            raise CheckpointError(f"{path} does not hold a JSON object. Correct it, or download it again.")
        return value

    def embedded_tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` if the checkpoint keeps its vocabulary with its weights, as GGUF does; else None."""
        return None

    def _download(self, files: list[str]) -> None:
        """A folder has nowhere to download from."""


class HubSource(Source):
    """Every file comes from the commit that `revision` named when the first was fetched."""

    def __init__(self, repo: str, revision: str | None, first_file: str | Sequence[str]) -> None:
        import huggingface_hub as hub

        with _hub_errors(repo):
            listing, problem = _list_or_use_cache(repo, revision, first_file)
            file = first_file if isinstance(first_file, str) else _first_present(repo, revision, listing, first_file)
            listed = [entry.rfilename for entry in listing.siblings or ()] if listing else []
            if listed and file not in listed:
                raise CheckpointError(f"{repo} has no {file}. {_remedy(file, listed)}")
            cached = hub.hf_hub_download(
                repo, file, revision=revision, local_files_only=listing is None, token=_token()
            )
        super().__init__(repo, Path(cached).parents[file.count("/")])
        self.commit = self.folder.name
        if listing is not None and listing.sha != self.commit:  # The branch moved between the two calls.
            with _hub_errors(repo):
                listing = _list_files(repo, self.commit)
        self._listed = {file.rfilename for file in listing.siblings or ()} if listing else set()
        if listing is None:
            self.name = f"The local copy of {repo} ({problem})"

    def has(self, file: str) -> bool:
        return file in self._listed or super().has(file)

    def files(self, subfolder: str = ".") -> list[str]:
        listed = (file for file in self._listed if PurePosixPath(file).parent == PurePosixPath(subfolder))
        return sorted({*listed, *super().files(subfolder)})

    def size(self, file: str) -> int:
        import huggingface_hub as hub

        if super().has(file):
            return super().size(file)
        with _hub_errors(self.name):
            url = hub.hf_hub_url(self.name, file, revision=self.commit)
            return hub.get_hf_file_metadata(url, token=_token(), retry_on_errors=True).size or 0

    def read(self, file: str, start: int, count: int) -> bytes:
        import huggingface_hub as hub
        from huggingface_hub import utils

        if not super().has(file):
            url = hub.hf_hub_url(self.name, file, revision=self.commit)
            headers = utils.build_hf_headers(token=_token()) | {"Range": f"bytes={start}-{start + count - 1}"}
            with (
                _hub_errors(self.name),
                utils.http_stream_backoff("GET", url, headers=headers, follow_redirects=True, timeout=60) as reply,
            ):
                utils.hf_raise_for_status(reply)
                if reply.status_code == HTTPStatus.PARTIAL_CONTENT:
                    return reply.read()
            self.fetch([file])  # A mirror that serves only whole files.
        return super().read(file, start, count)

    def _download(self, files: list[str]) -> None:
        import huggingface_hub as hub

        if not files:
            return
        with _hub_errors(self.name):
            with ThreadPoolExecutor(8) as pool:
                needed = sum(pool.map(self.size, files))
            if needed > (free := shutil.disk_usage(self.folder).free):
                raise CheckpointError(
                    f"{self.name} needs {gigabytes(needed)} of disk, but {self.folder} has {gigabytes(free)} free. "
                    "Free some space, or set HF_HOME to a folder on a larger disk."
                )
            for file in files:
                hub.hf_hub_download(self.name, file, revision=self.commit, token=_token())


def _remedy(missing: str, files: Iterable[str]) -> str:
    others = [file for file in files if file.endswith(".gguf")]
    if others and (missing == "config.json" or (missing.endswith(".gguf") and "-of-" not in missing)):
        return f"Add one of its GGUF files to the path: {', '.join(others[:30])}."
    return "Restore or download the whole checkpoint."


def is_inside(file: object) -> bool:
    """Whether a name that one of a checkpoint's files gives stays within the checkpoint."""
    return isinstance(file, str) and not file.startswith("/") and ".." not in PurePosixPath(file).parts


def _first_present(repo: str, revision: str | None, listing: Any, files: Sequence[str]) -> str:
    """With no listing, the local cache says which files there are."""
    import huggingface_hub as hub

    def present(file: str) -> bool:
        if listing is None:
            return isinstance(hub.try_to_load_from_cache(repo, file, revision=revision), str)
        return any(sibling.rfilename == file for sibling in listing.siblings or ())

    return next(filter(present, files), files[-1])


def _token() -> bool | None:
    """None lets the hub's client find the token. It fails in a home that cannot be read, where False goes without."""
    import huggingface_hub as hub

    try:
        hub.get_token()
    except OSError:
        return False
    return None


def _list_files(repo: str, revision: str | None) -> Any:
    """`model_info` tries only once. A busy hub is asked again, but a missing network is not waited for."""
    import huggingface_hub as hub
    from huggingface_hub import constants, utils

    utils.validate_repo_id(repo)
    url = f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision or 'main', safe='')}"
    headers = utils.build_hf_headers(token=_token())
    reply = utils.http_backoff("GET", url, headers=headers, timeout=_HUB_TIMEOUT, retry_on_exceptions=())
    utils.hf_raise_for_status(reply)
    return hub.ModelInfo(**reply.json())


def _list_or_use_cache(repo: str, revision: str | None, first_file: str | Sequence[str]) -> tuple[Any, str | None]:
    """The listing; or None, and the reason why the local copy must serve."""
    import huggingface_hub as hub
    from huggingface_hub import errors, utils

    try:
        return _list_files(repo, revision), None
    except errors.RevisionNotFoundError:
        raise
    except errors.HfHubHTTPError as error:  # Also for a gated model. A copy that was fetched with a token still serves.
        files = [first_file] if isinstance(first_file, str) else first_file
        if not any(isinstance(hub.try_to_load_from_cache(repo, file, revision=revision), str) for file in files):
            raise
        logger.warning("%s, so the local copy of %s is used.", problem := _answer(error), repo)
        return None, problem
    except (utils.httpx.HTTPError, errors.OfflineModeIsEnabled, json.JSONDecodeError):  # The last is a login page.
        return None, "huggingface.co could not be reached"


def _answer(error: Any) -> str:
    return f"huggingface.co answered with HTTP {error.response.status_code} {error.response.reason_phrase}".strip()


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    login = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except CheckpointError:
        raise
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then {login}."
        ) from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{repo} has no such revision. Pass one of its branches, tags or commits.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CheckpointError(
            f"{repo} is neither a folder nor a model on huggingface.co. Check the name; for a private model, {login}."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        # The client reports a refusal as a file that is missing from the cache.
        if refusal := next(
            (each for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError)), None
        ):
            status = refusal.response.status_code
            busy = status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR
            remedy = "Try again later." if busy else f"Check the name; for a private or gated model, {login}."
            raise CheckpointError(f"Downloading {repo} failed: {_answer(refusal)}. {remedy}") from error
        raise CheckpointError(
            f"{repo} is not a folder, is not in the local cache, and could not be fetched from huggingface.co. "
            f"Check the name and the network; for a private or gated model, {login}."
        ) from None
    except Exception as error:
        full = isinstance(error, OSError) and error.errno in _CANNOT_WRITE
        remedy = "Set HF_HOME to a writable folder with room." if full else "Check the name and the network."
        raise CheckpointError(f"Downloading {repo} failed: {' '.join(str(error).split())} {remedy}") from error
