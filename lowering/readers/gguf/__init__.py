"""GGUF, llama.cpp's format: the config, the weights and the tokenizer in one file, or its parts."""

from functools import partial

from lowering.readers.folder import Folder
from lowering.readers.gguf.config import read_config
from lowering.readers.gguf.parts import read_parts
from lowering.readers.gguf.tensors import read_tensors
from lowering.readers.gguf.text import read_text_files
from lowering.readers.source import Source


def read_gguf(folder: Folder, file: str) -> Source:
    """Read a GGUF file as a Source.

    A file on the hub downloads when a weight is first read. All else is in its header.
    """
    header = read_parts(folder, file)
    return Source(
        read_config(header),
        tensors=partial(read_tensors, header),
        text=partial(read_text_files, header.origin, header.metadata),
        close=folder.close,
    )
