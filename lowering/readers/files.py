"""A checkpoint's files, on disk or on the hub, and the refusal of those that cannot be read."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowering.passes.errors import LoweringError

Document = dict[str, Any]

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Folder:
    name: str
    """The path or hub id that the user gave."""
    path: Path
    download: Callable[[list[str]], None] | None = None
    """Brings those of the named files that the hub has into `path`. None for a local folder."""

    def fetch(self, files: Iterable[str]) -> None:
        if self.download and (absent := [file for file in files if not self.holds(file)]):
            self.download(absent)

    def holds(self, file: str) -> bool:
        with reading(self.origin(file)):
            return (self.path / file).is_file()

    def origin(self, file: str) -> str:
        """The file, as faults name it."""
        return f"{self.name}/{file}" if self.download else str(self.path / file)


@contextmanager
def reading(origin: object) -> Iterator[None]:
    """Turn the operating system's errors into refusals."""
    try:
        yield
    except OSError as error:
        raise LoweringError(f"{origin}: cannot be read ({error.strerror or error})") from error


def unreadable(path: Path, origin: str, fault: str) -> LoweringError:
    """The refusal of a file that did not parse."""
    with reading(origin), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            fault = "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    return LoweringError(f"{origin}: {fault}")


def read_document(path: Path, origin: str) -> Document:
    try:
        with reading(origin):
            document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise unreadable(path, origin, f"is not valid JSON ({error})") from error
    if not isinstance(document, dict):
        raise LoweringError(f"{origin}: is not a JSON object")
    return document
