"""A checkpoint's files, on disk or on the hub."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.readers.hub import Snapshot
from lowering.readers.open_files import OpenFiles
from lowering.text.files import Document, read_document, reading, refuse_pointer
from lowering.weights.lazy import Weight


@dataclass(frozen=True)
class Folder:
    name: str
    """The path or hub id that the user gave."""
    path: Path
    remote: Snapshot | None = None
    _files: OpenFiles = field(default_factory=OpenFiles)

    def holds(self, file: str) -> bool:
        with reading(self.origin(file)):
            return (self.path / file).is_file()

    def offers(self, file: str) -> bool:
        """Whether it holds the file, or the hub is known to have it."""
        return self.holds(file) or (self.remote is not None and self.remote.lists(file))

    def may_offer(self, file: str) -> bool:
        """Unlike `offers`, this counts a file that the hub could not be asked about."""
        return self.holds(file) or (self.remote is not None and not self.remote.lacks(file))

    def listing(self) -> list[str]:
        """Every file that it holds or can fetch."""
        held = {path.name for path in self.path.glob("*")}
        return sorted(held.union((self.remote and self.remote.files) or ()))

    def fetch(self, files: Iterable[str]) -> None:
        """Download those of the files that the hub may have, or refuse, naming them."""
        if self.remote:
            absent = [file for file in files if not self.holds(file) and self.may_offer(file)]
            if absent:
                self.remote.download(absent)

    def watch(self, files: Iterable[str]) -> None:
        """Have `close` refuse a change to any of these. A commit on the hub never changes."""
        if not self.remote:
            for file in files:
                with reading(self.origin(file)):
                    self._files.watch(self.path / file)

    def document(self, file: str) -> Document:
        self.fetch([file])
        self.watch([file])
        return read_document(self.path / file, self.origin(file))

    @contextmanager
    def stream(self, file: str) -> Iterator[BufferedReader]:
        """Open a file for its header. Of one on the hub, only what is read is fetched."""
        if self.remote and not self.holds(file):
            opened = self.remote.stream(file)
        else:
            opened = self._files.stream(self.path / file)
        with reading(self.origin(file)), opened as stream:
            refuse_pointer(stream, self.origin(file))
            yield stream

    def weight(
        self, file: str, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Weight:
        """Make a lazy Weight of the values that start at a byte of a file."""
        row_bytes = math.prod(shape[1:]) * dtype.itemsize

        def rows(start: int, stop: int) -> NDArray[Any]:
            content = self._read(file, offset + start * row_bytes, offset + stop * row_bytes)
            return content.view(dtype).reshape(stop - start, *shape[1:])

        return Weight(shape, dtype, rows)

    def close(self) -> None:
        """Let go of the files, and refuse them if any has changed since it was first seen."""
        self._files.close()
        if self.remote:
            self.remote.adopt()

    def origin(self, file: str) -> str:
        """The file, as faults name it."""
        return f"{self.name}/{file}" if self.remote else str(self.path / file)

    def _read(self, file: str, start: int, stop: int) -> NDArray[np.uint8]:
        if self.remote:
            self.fetch([file])
            self.remote.weights_were_read = True
        with reading(self.origin(file)):
            return self._files.read(self.path / file, start, stop)
