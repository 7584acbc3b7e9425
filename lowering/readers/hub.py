"""A model on the Hugging Face hub, as a Folder whose files arrive when they are asked for."""

import glob
import re
from contextlib import nullcontext
from pathlib import Path

from lowering.passes.errors import LoweringError
from lowering.readers.files import Folder

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_id(source: str) -> bool:
    names_a_file = source.endswith((".json", ".gguf", ".safetensors"))
    return bool(_HUB_ID.fullmatch(source)) and not names_a_file


def hub_folder(repository: str) -> Folder:
    """Fetch config.json alone. Later files come from the same commit, even if the model moves."""
    # A mistyped relative path looks like a hub id, so the first failure speaks of both.
    snapshot = _download(
        repository, None, ["config.json"], f"{repository}: no such file or folder, and on the hub"
    )

    def download(files: list[str]) -> None:
        # The library warns unless some file matches, and the others are all optional.
        _download(repository, snapshot.name, [*files, "config.json"], f"{repository}: on the hub")

    return Folder(repository, snapshot, download)


def _download(repository: str, commit: str | None, files: list[str], refusal: str) -> Path:
    # Imported here because it is slow to import, and local sources do without it.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    large = any(file.endswith(".safetensors") for file in files)
    patterns = [glob.escape(file) for file in files]
    try:
        with nullcontext() if large else disable_progress_bars():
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
