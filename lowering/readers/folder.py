"""A checkpoint's files, on disk or on the hub."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from lowering.text.files import reading


@dataclass(frozen=True)
class Folder:
    name: str
    """The path or hub id that the user gave."""
    path: Path
    download: Callable[[list[str]], None] | None = None
    """Brings those of the named files that the hub has into `path`. None for a local folder."""
    published: tuple[str, ...] = ()
    """The files that the hub has."""

    def fetch(self, files: Iterable[str]) -> None:
        if self.download and (absent := [file for file in files if not self.holds(file)]):
            self.download(absent)

    def holds(self, file: str) -> bool:
        with reading(self.origin(file)):
            return (self.path / file).is_file()

    def listing(self) -> list[str]:
        """Every file that it holds or can fetch."""
        return sorted(self.published or (path.name for path in self.path.glob("*")))

    def origin(self, file: str) -> str:
        """The file, as faults name it."""
        return f"{self.name}/{file}" if self.download else str(self.path / file)
