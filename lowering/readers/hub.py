"""A model on the Hugging Face hub, as a Folder whose files arrive when they are asked for."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import BufferedReader
from pathlib import Path
from typing import Any

from lowering.passes.errors import LoweringError
from lowering.readers.folder import Folder, Remote

HUB_NAME = re.compile(
    r"""
    (?P<repository> \w[\w.-]* / \w[\w.-]* ) (?<!\.json) (?<!\.gguf) (?<!\.safetensors)
    (?: : (?P<tag> \w[\w.-]* ) | / (?P<file> (?: \w[^/\\]* / )* [^/\\]+ \.gguf ) )?
    """,
    re.ASCII | re.VERBOSE,
)


def hub_folder(repository: str, revision: str | None, source: str) -> Folder:
    """Fetch only the list of files. They all come from one commit, even if the model moves."""
    # Imported here because it is slow to import, and local sources do without it.
    from huggingface_hub import HfFileSystem, errors, get_cached_repo_tree

    # A mistyped relative path looks like a hub id, so the first failure speaks of both.
    refusal = f"{source}: no such file or folder, and on the hub"
    snapshot = _download(repository, revision, [], refusal)

    def download(files: list[str]) -> None:
        _download(repository, snapshot.name, files, f"{repository}: on the hub")

    def open_file(file: str) -> BufferedReader:
        files: Any = HfFileSystem(skip_instance_cache=True)
        return BufferedReader(files.open(f"{repository}/{file}", revision=snapshot.name))

    try:
        published = get_cached_repo_tree(repository, revision=snapshot.name)
    except errors.CachedRepoTreeNotFoundError:  # offline, with a cache that another tool filled
        published = []
    remote = Remote(tuple(file.path for file in published), download, open_file)
    return Folder(repository, snapshot, remote)


def _download(repository: str, commit: str | None, files: list[str], refusal: str) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    large = any(file.endswith((".safetensors", ".gguf")) for file in files)
    patterns = [glob.escape(file) for file in files]
    try:
        with nullcontext() if large else disable_progress_bars(), _no_warnings():
            return Path(snapshot_download(repository, revision=commit, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise LoweringError(
            f"{repository}: this model is gated; ask for access on its hub page, "
            "then sign in with `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise LoweringError(
            f"{refusal} there is no such model (a private one needs `hf auth login`)"
        ) from error
    except Exception as error:  # the library lets its HTTP client's own errors through
        cause = str(error).strip().partition("\n")[0]
        raise LoweringError(f"{refusal} it could not be fetched ({cause})") from error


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
