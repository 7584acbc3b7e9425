"""Find what a source's name stands for: a folder or a file, on disk or on the hub."""

import os
from dataclasses import dataclass
from pathlib import Path

from lowering.errors import LoweringError
from lowering.paths import user_path
from lowering.readers.folder import Folder
from lowering.readers.hub import HUB_NAME, open_snapshot
from lowering.text.files import reading


@dataclass(frozen=True)
class Location:
    folder: Folder
    file: str | None = None
    """The one file that was named, if it was not the folder."""
    tag: str | None = None
    """A word in the name of the GGUF file that is meant."""


def locate(source: str | os.PathLike[str], revision: str | None) -> Location:
    """Find the folder or the file that a source names, on disk or on the hub.

    Only a string can name a model on the hub, and only there does `revision` count.
    """
    path = user_path(source)
    with reading(path):
        if path.is_dir():
            return Location(Folder(str(path), path))
        if path.is_file():
            return Location(Folder(str(path.parent), path.parent), path.name)
    if not (isinstance(source, str) and (name := HUB_NAME.fullmatch(source))):
        raise LoweringError(f"{source}: no such file or folder")
    if Path(path.parts[0]).is_dir():
        # A slip in a local path must not fetch a stranger's model of that name.
        raise LoweringError(
            f"{source}: no such file or folder (it is not taken for a hub id, "
            f"because the folder {path.parts[0]} exists here)"
        )
    snapshot = open_snapshot(name["repository"], name["subfolder"] or "", revision)
    return Location(Folder(snapshot.name, snapshot.path, snapshot), name["file"], name["tag"])
