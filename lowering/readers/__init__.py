"""Readers turn a checkpoint into a Source: a Config, and lazy tensors and text files."""

import os
from pathlib import Path

from lowering.passes.errors import LoweringError
from lowering.readers.checkpoint import read_config_file, read_folder
from lowering.readers.files import Folder, reading
from lowering.readers.hub import hub_folder, is_hub_id
from lowering.source import Source

__all__ = ["read"]


def read(source: str | os.PathLike[str]) -> Source:
    """Read a folder, a lone JSON file or a hub id. Only a string can be a hub id."""
    path = Path(source)
    with reading(path):
        if path.is_dir():
            return read_folder(Folder(str(path), path))
        if path.is_file():
            return _read_file(path)
    if not (isinstance(source, str) and is_hub_id(source)):
        raise LoweringError(f"{source}: no such file or folder")
    if path.parent.is_dir():
        # A slip in a local path must not fetch a stranger's model of that name.
        raise LoweringError(
            f"{source}: no such file or folder (it is not taken for a hub id, "
            f"because the folder {path.parent} exists here)"
        )
    return read_folder(hub_folder(source))


def _read_file(path: Path) -> Source:
    match path.suffix.lower():
        case ".json":
            return read_config_file(path)
        case ".gguf":
            raise LoweringError(f"{path}: GGUF files are not supported; use the safetensors model")
        case _:
            raise LoweringError(f"{path}: not a JSON config; give the model's whole folder")
