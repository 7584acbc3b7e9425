"""The start of a safetensors file, which says where each tensor lies.

The safetensors package maps a file by its name, so it can neither read one that is already open nor
survive one that is cut off under it.
"""

import json
import math
import os
from dataclasses import dataclass
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from lowering.errors import LoweringError, type_faults
from lowering.readers.folder import Folder
from lowering.weights.lazy import BFLOAT16, FLOAT16, FLOAT32, Weight

FLOAT_TYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
CODE_TYPES: dict[str, np.dtype[Any]] = {
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
"""Only a quantized checkpoint has these."""
TYPES: dict[str, np.dtype[Any]] = {**FLOAT_TYPES, **CODE_TYPES}

_LENGTH_BYTES = 8
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Entry:
    """A tensor, in the format's own words."""

    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]
    """Its first byte and the one after its last, counted from the end of the header."""


_ENTRIES = TypeAdapter(dict[str, Entry])


@dataclass(frozen=True)
class Header:
    folder: Folder
    file: str
    size: int
    entries: dict[str, Entry]

    def weight(self, name: str) -> Weight:
        """Make a lazy Weight of a tensor whose type is one of `TYPES`."""
        entry = self.entries[name]
        dtype, first = TYPES[entry.dtype], self.size + entry.data_offsets[0]
        return self.folder.weight(self.file, first, entry.shape, dtype)


def type_name(dtype: np.dtype[Any]) -> str:
    return next(name for name in TYPES if TYPES[name] == dtype)


def read_header(folder: Folder, file: str) -> Header:
    with folder.stream(file) as stream:
        try:
            return Header(folder, file, *_parse(stream))
        except (ValueError, RecursionError) as error:
            raise LoweringError(
                f"{folder.origin(file)}: is cut off, or is not a safetensors file ({error})"
            ) from error


def _parse(stream: BinaryIO) -> tuple[int, dict[str, Entry]]:
    length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
    header_size, file_size = _LENGTH_BYTES + length, stream.seek(0, os.SEEK_END)
    if header_size > min(file_size, _MOST_HEADER_BYTES):
        raise ValueError(f"its header claims {header_size:,} of its {file_size:,} bytes")
    stream.seek(_LENGTH_BYTES)
    entries, used = _entries(stream.read(length)), 0
    for name, entry in entries.items():
        first, end = entry.data_offsets
        if first != used or end < first:
            raise ValueError(f"tensor {name} does not follow the one before it")
        dtype = TYPES.get(entry.dtype)
        if dtype and end - first != math.prod(entry.shape) * dtype.itemsize:
            raise ValueError(f"tensor {name} of shape {list(entry.shape)} has {end - first} bytes")
        used = end
    if header_size + used != file_size:
        raise ValueError(f"it has {file_size:,} bytes, and its header says {header_size + used:,}")
    return header_size, entries


def _entries(header: bytes) -> dict[str, Entry]:
    """Parse the header's tensors, in the order of their bytes."""
    if not isinstance(document := json.loads(header), dict):
        raise ValueError("its header is not a JSON object")
    document.pop("__metadata__", None)
    try:
        entries = _ENTRIES.validate_python(document)
    except ValidationError as error:
        raise ValueError(next(type_faults(error, ": ".join, with_values=False))) from error
    return dict(sorted(entries.items(), key=lambda named: named[1].data_offsets))
