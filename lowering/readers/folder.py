"""A checkpoint's files, on disk or on the hub."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

from lowering.text.files import reading


@dataclass(frozen=True)
class Remote:
    """The hub's side of a Folder."""

    files: tuple[str, ...]
    download: Callable[[list[str]], None]
    """Brings those of the named files that the hub has into the Folder's `path`."""
    open: Callable[[str], BufferedReader]
    """Fetches only the stretches of a file that are read."""


@dataclass(frozen=True)
class Folder:
    name: str
    """The path or hub id that the user gave."""
    path: Path
    remote: Remote | None = None

    def fetch(self, files: Iterable[str]) -> None:
        if self.remote and (absent := [file for file in files if not self.holds(file)]):
            self.remote.download(absent)

    def holds(self, file: str) -> bool:
        with reading(self.origin(file)):
            return (self.path / file).is_file()

    def offers(self, file: str) -> bool:
        return self.holds(file) or (self.remote is not None and file in self.remote.files)

    def listing(self) -> list[str]:
        """Every file that it holds or can fetch."""
        held = {path.name for path in self.path.glob("*")}
        return sorted(held.union(self.remote.files if self.remote else ()))

    def open(self, file: str) -> BufferedReader:
        if self.remote and not self.holds(file):
            return self.remote.open(file)
        return (self.path / file).open("rb")

    def origin(self, file: str) -> str:
        """The file, as faults name it."""
        return f"{self.name}/{file}" if self.remote else str(self.path / file)
