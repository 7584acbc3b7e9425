"""Readers turn a checkpoint into a Source: a Config, and lazy tensors and text files."""

import os
from pathlib import Path

from lowering.passes.errors import LoweringError
from lowering.readers.checkpoint import read_config_file, read_folder
from lowering.readers.folder import Folder
from lowering.readers.gguf import read_gguf
from lowering.readers.gguf.choosing import choose_file, offers_only_gguf
from lowering.readers.gguf.header import MAGIC
from lowering.readers.hub import HUB_NAME, hub_folder
from lowering.source import Source
from lowering.text.files import read_bytes, reading

__all__ = ["read"]


def read(source: str | os.PathLike[str], revision: str | None = None) -> Source:
    """Read a folder, a GGUF or JSON file, or a model on the hub, which only a string can name."""
    path = Path(source)
    with reading(path):
        is_folder, is_file = path.is_dir(), path.is_file()
    if revision is not None and (is_folder or is_file):
        raise LoweringError(f"{source}: is on disk, and revision ({revision!r}) is for the hub")
    if is_folder:
        return _read_folder(Folder(str(path), path))
    if is_file:
        return _read_file(path)
    if not (isinstance(source, str) and (name := HUB_NAME.fullmatch(source))):
        raise LoweringError(f"{source}: no such file or folder")
    if Path(path.parts[0]).is_dir():
        # A slip in a local path must not fetch a stranger's model of that name.
        raise LoweringError(
            f"{source}: no such file or folder (it is not taken for a hub id, "
            f"because the folder {path.parts[0]} exists here)"
        )
    folder = hub_folder(name["repository"], revision, source)
    return read_gguf(folder, name["file"]) if name["file"] else _read_folder(folder, name["tag"])


def _read_folder(folder: Folder, tag: str | None = None) -> Source:
    if tag or offers_only_gguf(folder):
        return read_gguf(folder, choose_file(folder, tag))
    return read_folder(folder)


def _read_file(path: Path) -> Source:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return read_config_file(path)
    # Ollama's and the hub's stores name a file by its hash.
    if suffix == ".gguf" or read_bytes(path, path, len(MAGIC)) == MAGIC:
        return read_gguf(Folder(str(path.parent), path.parent), path.name)
    raise LoweringError(f"{path}: not a GGUF file or a JSON config; give the model's whole folder")
