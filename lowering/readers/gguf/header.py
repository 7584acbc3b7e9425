"""The start of a GGUF file: its metadata, and where each tensor lies.

gguf.GGUFReader makes arrays for every string, which takes seconds and half a gigabyte for a large
vocabulary, and it trusts the counts that a broken file gives.
"""

import math
import os
import reprlib
import struct
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NoReturn

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType

from lowering.errors import LoweringError
from lowering.readers.folder import Folder
from lowering.text.files import Document

MAGIC = b"GGUF"

_VERSIONS = (2, 3)
_MOST_ENTRIES = 1 << 16
_MOST_ARRAY_ITEMS = 1 << 24  # in all arrays together
_MOST_HEADER_BYTES = 1 << 28
_MOST_AXES = 4
_UINT32, _UINT64 = struct.Struct("<I"), struct.Struct("<Q")


@dataclass(frozen=True)
class StoredTensor:
    folder: Folder
    file: str
    offset: int
    shape: tuple[int, ...]
    """Slowest axis first, the reverse of the file's order."""
    kind: GGMLQuantizationType

    @property
    def nbytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // block_size * block_bytes

    def peek(self) -> bytes:
        """Read a small tensor without downloading its file."""
        with self.folder.stream(self.file) as stream:
            stream.seek(self.offset)
            return stream.read(self.nbytes)


@dataclass(frozen=True)
class Header:
    origin: str
    metadata: Document
    tensors: dict[str, StoredTensor]


def read_header(folder: Folder, file: str) -> Header:
    with folder.stream(file) as stream:
        return _Parser(stream, folder, file).header()


class _Parser:
    def __init__(self, stream: BinaryIO, folder: Folder, file: str) -> None:
        self._stream, self._folder, self._file = stream, folder, file
        self._origin = folder.origin(file)
        self._size = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        self._bytes_left = min(self._size, _MOST_HEADER_BYTES)
        self._items_left = _MOST_ARRAY_ITEMS

    def header(self) -> Header:
        if (magic := self._bytes(min(len(MAGIC), self._size))) != MAGIC:
            self._refuse(f"is not a GGUF file: it starts with {magic!r}")
        if (version := self._number(_UINT32)) not in _VERSIONS:
            if version >> 24 in _VERSIONS:
                self._refuse("is big-endian; only little-endian GGUF files are supported")
            self._refuse(f"GGUF version {version} is not supported, only 2 and 3")
        tensor_count = self._count("tensors", _MOST_ENTRIES)
        metadata: Document = {}
        for _ in range(self._count("metadata keys", _MOST_ENTRIES)):
            key = self._new_name(metadata, "key")
            metadata[key] = self._value(key, self._number(_UINT32))
        tensors: dict[str, StoredTensor] = {}
        for _ in range(tensor_count):
            name = self._new_name(tensors, "tensor")
            tensors[name] = self._tensor(name)
        return Header(self._origin, metadata, self._placed(tensors, metadata))

    def _value(self, key: str, kind: int) -> Any:
        if kind == GGUFValueType.ARRAY:
            kind, count = self._number(_UINT32), self._count(f"items in {key}", self._items_left)
            self._items_left -= count
            return self._items(key, kind, count)
        [value] = self._items(key, kind, 1)
        # The shortest decimal of a float32 is the number that the publisher wrote.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _items(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if kind not in GGUFReader.gguf_scalar_to_np:
            self._refuse(f"{key} has values of type {kind}, which is no number or string")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        numbers: list[Any] = np.frombuffer(self._bytes(count * dtype.itemsize), dtype).tolist()
        return numbers

    def _tensor(self, name: str) -> StoredTensor:
        if (axes := self._number(_UINT32)) > _MOST_AXES:
            self._refuse(f"tensor {name} has {axes} axes, over the limit of {_MOST_AXES}")
        shape = tuple(self._number(_UINT64) for _ in range(axes))[::-1]
        if (number := self._number(_UINT32)) not in GGML_QUANT_SIZES:
            self._refuse(f"tensor {name} has the unknown type {number}")
        kind = GGMLQuantizationType(number)
        if math.prod(shape[-1:]) % GGML_QUANT_SIZES[kind][0]:
            self._refuse(f"tensor {name} of shape {list(shape)} is not whole {kind.name} blocks")
        return StoredTensor(self._folder, self._file, self._number(_UINT64), shape, kind)

    def _placed(
        self, tensors: dict[str, StoredTensor], metadata: Document
    ) -> dict[str, StoredTensor]:
        """The file counts offsets from the aligned end of the header."""
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
            self._refuse(f"general.alignment ({reprlib.repr(alignment)}) is not a power of two")
        start, used = self._stream.tell() + -self._stream.tell() % alignment, 0
        for name, tensor in sorted(tensors.items(), key=lambda entry: entry[1].offset):
            if tensor.offset < used:
                self._refuse(f"tensor {name} overlaps the one before it")
            if start + (used := tensor.offset + tensor.nbytes) > self._size:
                self._refuse(f"is cut off at {self._size:,} bytes, before the end of tensor {name}")
        return {name: replace(one, offset=start + one.offset) for name, one in tensors.items()}

    def _new_name(self, earlier: Document, what: str) -> str:
        if (name := self._string()) in earlier:
            self._refuse(f"has the {what} {name!r} twice")
        return name

    def _count(self, what: str, limit: int) -> int:
        if (count := self._number(_UINT64)) > limit:
            self._refuse(f"claims {count:,} {what}, over the limit of {limit:,}")
        return count

    def _string(self) -> str:
        return self._bytes(self._number(_UINT64)).decode(errors="replace")

    def _number(self, form: struct.Struct) -> int:
        number: int = form.unpack(self._bytes(form.size))[0]
        return number

    def _bytes(self, count: int) -> bytes:
        self._bytes_left -= count
        if self._bytes_left < 0:
            self._refuse(
                f"is cut off or damaged: its header asks for {count:,} more bytes "
                f"at byte {self._stream.tell():,}"
            )
        return self._stream.read(count)

    def _refuse(self, fault: str) -> NoReturn:
        raise LoweringError(f"{self._origin}: {fault}")
