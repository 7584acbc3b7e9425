"""Keep a checkpoint's files open, and notice when one of them changes."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from io import BufferedReader
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError

_Version = tuple[int, int, int, int] | None
"""What tells a file from one that replaced it. None stands for no file."""


class _Descriptor:
    """It closes with its last reference, so never under a thread that is reading."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)

    def version(self) -> _Version:
        return _version(os.fstat(self.number))


class OpenFiles:
    """Reads a checkpoint's files, and notices if one changes meanwhile.

    Every read gives the bytes that a file had when it was first seen, or is refused.

    Files are not mapped: mapped pages stay resident, and touching one that was cut off kills the
    process. Any number of threads may read at once.
    """

    def __init__(self) -> None:
        self._versions: dict[Path, _Version] = {}
        # Shards may outnumber the files that a process can hold open. Those are opened again.
        self._open = lru_cache(os.sysconf("SC_OPEN_MAX") // 4)(_Descriptor)

    def watch(self, path: Path) -> None:
        """Remember a file that is read by its name, or remember that it is absent."""
        self._versions.setdefault(path, _version_at(path))
        if path.is_file():
            # Some network file systems give a file a new inode number unless it is held open.
            with suppress(OSError):
                self._open(path)

    def read(self, path: Path, start: int, stop: int) -> NDArray[np.uint8]:
        content = np.empty(stop - start, np.uint8)
        descriptor, done = self._descriptor(path), 0
        while done < len(content):
            if not (count := os.preadv(descriptor.number, [content[done:].data], start + done)):
                raise EOFError("it was cut off after it was opened")
            done += count
        self._refuse_change(path, descriptor.version())
        return content

    @contextmanager
    def stream(self, path: Path) -> Iterator[BufferedReader]:
        """Read a file from its start, in one thread at a time."""
        descriptor = self._descriptor(path)
        try:
            with open(descriptor.number, "rb", closefd=False) as stream:
                stream.seek(0)
                yield stream
        finally:  # a change also explains whatever else went wrong
            self._refuse_change(path, descriptor.version())

    def close(self) -> None:
        """Refuse the files if any name now leads to something else than it did."""
        try:
            for path in self._versions:
                self._refuse_change(path, _version_at(path))
        finally:
            self._open.cache_clear()

    def _descriptor(self, path: Path) -> _Descriptor:
        descriptor = self._open(path)
        if path not in self._versions:
            self._versions[path] = descriptor.version()
        return descriptor

    def _refuse_change(self, path: Path, now: _Version) -> None:
        if now != self._versions[path]:
            raise LoweringError(
                f"{path}: changed while the model was being read; "
                "try again once nothing writes to it"
            )


def _version(status: os.stat_result) -> _Version:
    # A copy can restore the time of the last write, but not that of the last change.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _version_at(path: Path) -> _Version:
    try:
        return _version(path.stat())
    except OSError:
        return None
