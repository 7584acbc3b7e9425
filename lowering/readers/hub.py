"""One commit of a model on the Hugging Face hub, whose files arrive when they are asked for.

The hub's library is imported inside the functions, because it is slow to import and local sources
do without it.
"""

import glob
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from lowering.errors import LoweringError

HUB_NAME = re.compile(
    r"""
    (?P<repository> \w[\w.-]* / \w[\w.-]* ) (?<!\.json) (?<!\.gguf) (?<!\.safetensors)
    (?: / (?P<file> (?: \w[^/\\]* / )* [^/\\]+ \.gguf )
      | (?P<subfolder> (?: / \w[^/\\:]* )* ) (?<!\.json) (?<!\.gguf) (?<!\.safetensors) /?
        (?: : (?P<tag> \w[\w.-]* ) )? )
    """,
    re.ASCII | re.VERBOSE,
)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_WAITS = (0.5, 1, 2, 4)  # seconds before each new attempt

_Answer = TypeVar("_Answer")


@dataclass
class Snapshot:
    """A folder of a repository. All its files come from one commit, even if the model moves."""

    repository: str
    revision: str
    commit: str
    prefix: str
    """The subfolder and a slash, or nothing."""
    files: Collection[str] | None
    """None offline, where the tool that filled the cache kept no list of them."""
    outage: Exception | None
    """Why the hub could not be asked, if it could not."""
    weights_were_read: bool = False

    @property
    def name(self) -> str:
        return f"{self.repository}/{self.prefix}".removesuffix("/")

    @property
    def path(self) -> Path:
        return _cache(self.repository) / "snapshots" / self.commit / self.prefix

    def lists(self, file: str) -> bool:
        return self.files is not None and file in self.files

    def lacks(self, file: str) -> bool:
        """Whether the commit is known to have no such file."""
        if self.files is not None:
            return file not in self.files
        return (_cache(self.repository) / ".no_exist" / self.commit / self.prefix / file).exists()

    def download(self, files: list[str]) -> None:
        with self._fetching(f"{self.name}: the cache lacks {', '.join(files)}"):
            _retried(lambda: _download(self.repository, self.commit, self.prefix, files))
            if not all((self.path / file).is_file() for file in files):
                raise ConnectionError("the hub did not list its files")

    @contextmanager
    def stream(self, file: str) -> Iterator[BufferedReader]:
        """Open a file on the hub, to fetch only the stretches of it that are read."""
        from huggingface_hub import HfFileSystem

        def open_file() -> Any:
            files: Any = HfFileSystem(skip_instance_cache=True)
            return files.open(f"{self.name}/{file}", revision=self.commit)

        fault = f"{self.name}/{file}: cannot be read: the cache lacks it"
        with self._fetching(fault), _no_warnings(), BufferedReader(_retried(open_file)) as stream:
            yield stream

    def adopt(self) -> None:
        """Make this commit the one that the revision means offline, if it has the better claim.

        A commit of which only the config was read must not take the place of a whole model.
        """
        pointer = _pointer(self.repository, self.revision)
        if self.outage or self.revision == self.commit:
            return
        with suppress(OSError):  # a shared cache may be read-only
            if self.weights_were_read or not pointer.exists():
                pointer.parent.mkdir(parents=True, exist_ok=True)
                draft = pointer.with_name(f"{pointer.name}.{uuid4().hex}.tmp")
                draft.write_text(self.commit)
                draft.replace(pointer)

    @contextmanager
    def _fetching(self, fault: str) -> Iterator[None]:
        try:
            if self.outage:
                raise self.outage
            yield
        except LoweringError:
            raise
        except Exception as error:  # the library lets its HTTP client's own errors through
            refusal = _refusal(self.repository, self.revision, f"{fault}, and on the hub", error)
            if self.files is None:
                refusal += f"; if the model has no such files, export the folder {self.path}"
            raise LoweringError(refusal) from error


def open_snapshot(repository: str, subfolder: str, revision: str | None) -> Snapshot:
    """Fetch only the list of files. Where the hub cannot be asked, the cache answers."""
    from huggingface_hub import errors

    revision = "main" if revision is None else revision
    if not isinstance(revision, str) or {"", ".", ".."} & set(revision.split("/")):
        raise LoweringError(f"{repository}: revision ({revision!r}) is no branch, tag or commit")
    outage = None
    try:
        commit = _retried(lambda: _published_commit(repository, revision))
        files: list[str] | None = _retried(lambda: _published_files(repository, commit))
    except Exception as error:
        cached = _cached_commit(repository, revision)
        if not cached or isinstance(error, errors.RevisionNotFoundError):
            # A mistyped relative path looks like a hub id, so this speaks of both.
            fault = f"{repository}{subfolder}: no such file or folder, and on the hub"
            raise LoweringError(_refusal(repository, revision, fault, error)) from error
        commit, files, outage = cached, _cached_files(repository, cached), error

    prefix = f"{subfolder}/".removeprefix("/")
    if files is not None:
        files = [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
        if subfolder and not files:
            raise LoweringError(f"{repository}: has no folder {prefix} at revision {revision}")
    listed = None if files is None else frozenset(files)
    snapshot = Snapshot(repository, revision, commit, prefix, listed, outage)
    snapshot.adopt()
    return snapshot


def _published_commit(repository: str, revision: str) -> str:
    from huggingface_hub import HfApi

    if _COMMIT.fullmatch(revision) and _cached_files(repository, revision) is not None:
        return revision
    commit = str(HfApi().model_info(repository, revision=revision).sha)
    if not _COMMIT.fullmatch(commit):
        raise ConnectionError(f"the hub named the commit {commit!r}")
    return commit


def _published_files(repository: str, commit: str) -> list[str]:
    from huggingface_hub import HfApi

    _download(repository, commit, "", [])  # which leaves the list in the cache, if all goes well
    return _cached_files(repository, commit) or HfApi().list_repo_files(repository, revision=commit)


def _cached_commit(repository: str, revision: str) -> str | None:
    commit = revision
    with suppress(OSError, ValueError):
        commit = _pointer(repository, revision).read_text().strip()
    held = _COMMIT.fullmatch(commit) and (_cache(repository) / "snapshots" / commit).is_dir()
    return commit if held else None


def _cached_files(repository: str, commit: str) -> list[str] | None:
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(repository, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def _cache(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"


def _pointer(repository: str, revision: str) -> Path:
    """The file in which the cache records a revision's commit."""
    return _cache(repository) / "refs" / revision


def _download(repository: str, commit: str, prefix: str, files: list[str]) -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    large = any(file.endswith((".safetensors", ".gguf")) for file in files)
    patterns = [glob.escape(prefix + file) for file in files]
    with nullcontext() if large else disable_progress_bars(), _no_warnings():
        snapshot_download(repository, revision=commit, allow_patterns=patterns)


def _retried(request: Callable[[], _Answer]) -> _Answer:
    """Ask a busy hub again. The library does so for a file's bytes, but not for its lists."""
    for wait in _WAITS:
        try:
            return request()
        except Exception as error:
            if _status(error) not in _PASSING_STATUSES:
                raise
        time.sleep(wait)
    return request()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status(error: Exception) -> int | None:
    from huggingface_hub.errors import HfHubHTTPError

    answers = (cause.response for cause in _causes(error) if isinstance(cause, HfHubHTTPError))
    return next((answer.status_code for answer in answers), None)


def _refusal(repository: str, revision: str, fault: str, error: Exception) -> str:
    """Say what went wrong, in words that continue `fault` unless they have advice of their own."""
    from huggingface_hub import errors

    for cause in _causes(error):
        match cause:
            case errors.GatedRepoError():
                return (
                    f"{repository}: this model is gated; ask for access on its hub page, "
                    "then sign in with `hf auth login`"
                )
            case errors.RevisionNotFoundError():
                return f"{repository}: has no revision {revision!r} on the hub"
            case errors.RepositoryNotFoundError():
                return f"{fault} there is no such model (a private one needs `hf auth login`)"
            case errors.OfflineModeIsEnabled():
                return f"{fault} nothing can be fetched while HF_HUB_OFFLINE is set"
    reason = str(error).strip().partition("\n")[0]
    return f"{fault} it could not be fetched ({reason})"


@contextmanager
def _no_warnings() -> Iterator[None]:
    """The library warns when it has none of the files, which here is an ordinary answer."""
    from huggingface_hub import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
