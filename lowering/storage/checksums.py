"""Checksums of an export's files. They show damage and mix-ups, and are no proof of origin.

The weights are too large to read twice in an export, or even once when one is opened. So their
checksum is made of each tensor's, taken as it is written, and is also stored at the end of their
file. Opening checks a sample of the file that includes that end.
"""

import hashlib
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from xxhash import xxh3_64 as Checksum

__all__ = [
    "Checksum",
    "file_checksum",
    "joined_checksum",
    "sample_checksum",
    "weights_checksum",
]

_SAMPLES, _SAMPLE_BYTES = 256, 4096
_PIECE_BYTES = 1 << 20
_SEAL_BYTES = len(Checksum().hexdigest())


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, Checksum).hexdigest()


def sample_checksum(path: Path) -> str:
    """Hash stretches that are spread evenly over the file, from its first byte to its last."""
    checksum, last = Checksum(), max(path.stat().st_size - _SAMPLE_BYTES, 0)
    with path.open("rb", buffering=0) as file:
        for index in range(_SAMPLES):
            file.seek(last * index // (_SAMPLES - 1))
            checksum.update(file.read(_SAMPLE_BYTES))
    return checksum.hexdigest()


def joined_checksum(tensors: Iterable[Checksum]) -> str:
    """Join the checksums of a file's tensors, each with the padding that follows it."""
    return Checksum(b"".join(tensor.digest() for tensor in tensors)).hexdigest()


def weights_checksum(path: Path, offsets: Iterable[int]) -> str:
    """Work out the joined checksum of a weights file, given where its tensors start."""
    size, tensors = path.stat().st_size - _SEAL_BYTES, []
    with path.open("rb") as file:
        for start, end in pairwise([*sorted({0, *(at for at in offsets if at < size)}), size]):
            tensors.append(Checksum())
            for at in range(start, end, _PIECE_BYTES):
                tensors[-1].update(file.read(min(_PIECE_BYTES, end - at)))
    return joined_checksum(tensors)
