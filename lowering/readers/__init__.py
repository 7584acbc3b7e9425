"""Readers turn a checkpoint into a Source: a Config, and lazy tensors and text files."""

import os
from pathlib import PurePath

from lowering.errors import LoweringError
from lowering.readers.checkpoint import read_config_file, read_folder
from lowering.readers.folder import Folder
from lowering.readers.gguf import read_gguf
from lowering.readers.gguf.choosing import choose_file, offers_only_gguf
from lowering.readers.gguf.header import MAGIC
from lowering.readers.locating import locate
from lowering.readers.lora import is_adapter, read_adapter
from lowering.readers.source import Source

__all__ = ["read"]


def read(source: str | os.PathLike[str], revision: str | None = None) -> Source:
    """Read a folder, a GGUF or JSON file, or a model on the hub, which only a string can name."""
    location = locate(source, revision)
    folder = location.folder
    if revision is not None and not folder.remote:
        raise LoweringError(f"{source}: is on disk, and revision ({revision!r}) is for the hub")
    if location.file:
        return _read_file(folder, location.file)
    if location.tag or offers_only_gguf(folder):
        return read_gguf(folder, choose_file(folder, location.tag))
    return read_adapter(folder) if is_adapter(folder) else read_folder(folder)


def _read_file(folder: Folder, file: str) -> Source:
    suffix = PurePath(file).suffix.lower()
    if suffix == ".json":
        return read_config_file(folder, file)
    if suffix != ".gguf":  # Ollama's and the hub's stores name a file by its hash
        with folder.stream(file) as stream:
            if stream.read(len(MAGIC)) != MAGIC:
                raise LoweringError(
                    f"{folder.origin(file)}: not a GGUF file or a JSON config; "
                    "give the model's whole folder"
                )
    return read_gguf(folder, file)
