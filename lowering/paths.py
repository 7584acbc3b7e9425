"""The paths that users give us."""

import os
from pathlib import Path

from lowering.errors import LoweringError


def user_path(path: str | os.PathLike[str]) -> Path:
    """Read a leading `~` as a shell does: as a home folder, unless it names no user."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise LoweringError(f"{path!r} is not a path")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)
