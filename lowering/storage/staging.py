"""Write a folder's files so that all of them appear or none, even if the process is killed.

They are written in a hidden staging folder. For a new destination, one rename publishes them. In an
existing one they are swapped in one by one, under a lock, and after a list of the moves has been
saved. Whoever finds that list still there undoes the moves.
"""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from lowering.errors import LoweringError

Move = tuple[Path, Path]
Swap = Callable[[Path, Path], list[Move]]
"""(the new files' folder, one for files to discard) -> the moves to make. It may refuse."""

_STAGING, _LOCK, _JOURNAL = ".lowering-partial-", ".lowering-lock", "moves.json"
_MOVES = TypeAdapter(list[Move])


@contextmanager
def writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoweringError(f"{out} could not be written: {error}") from None


@contextmanager
def held(out: Path) -> Iterator[None]:
    """Keep other writers out of an existing folder, and undo any swap that was killed in it."""
    with FileLock(out / _LOCK):
        try:
            for staging in out.glob(f"{_STAGING}*"):
                _undo(staging)
            _remove_abandoned(out)
            yield
        finally:
            # A waiter sees that the file it has locked is gone, and makes another.
            with suppress(OSError):
                (out / _LOCK).unlink()


def names_in(out: Path) -> set[str]:
    """List a folder, less our own hidden files."""
    return {path.name for path in out.iterdir() if not path.name.startswith((_STAGING, _LOCK))}


@contextmanager
def staged(out: Path, size: int, swap: Swap) -> Iterator[Path]:
    """Give a folder to write about `size` bytes in. Its files go to `out` if all goes well."""
    with scratch_beside(out, size) as staging:
        (new := staging / "new").mkdir()
        yield new
        if not _renamed(new, out):
            with held(out):
                _swap_in(new, out, swap)


@contextmanager
def scratch_beside(out: Path, size: int) -> Iterator[Path]:
    """Give a hidden folder with room for `size` bytes, on the file system that `out` will be on."""
    with writing(out):
        # An existing folder may be a mount point, and a rename does not cross file systems.
        home = next(path for path in (out.absolute(), *out.absolute().parents) if path.is_dir())
        _remove_abandoned(home)
        if size > (free := shutil.disk_usage(home).free):
            raise LoweringError(f"{out}: {size:,} bytes are needed, and the disk has {free:,} free")
        with _staging(home) as staging:
            yield staging


@contextmanager
def _staging(home: Path) -> Iterator[Path]:
    """Make a staging folder. Its lock tells others that its owner is alive."""
    staging = home / f"{_STAGING}{uuid.uuid4().hex}"
    try:
        staging.mkdir()
        with FileLock(staging / _LOCK):
            (staging / "retired").mkdir()
            yield staging
    finally:
        _remove(staging)


def _renamed(new: Path, out: Path) -> bool:
    """Publish `new` as `out`, unless that exists. Another writer may make it at any moment."""
    if out.is_dir():
        return False
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        new.rename(out)
    except OSError:
        if not out.is_dir():
            raise
        return False
    return True


def _swap_in(new: Path, out: Path, swap: Swap) -> None:
    # The journal's paths start from `out`, so that they hold wherever it is mounted next time.
    with _staging(out) as staging:
        arriving, retired = new.rename(staging / "new"), staging / "retired"
        moves = swap(arriving, retired)
        journal = [(source.relative_to(out), target.relative_to(out)) for source, target in moves]
        (staging / _JOURNAL).write_bytes(_MOVES.dump_json(journal))
        try:
            for source, target in moves:
                source.rename(target)
            (staging / _JOURNAL).unlink()
        finally:
            _undo(staging)


def _undo(staging: Path) -> None:
    """Take back the moves of an unfinished swap. This can itself be killed and run again."""
    out, journal = staging.parent, staging / _JOURNAL
    if not journal.exists():
        return
    with suppress(ValidationError):  # it was cut off, and so nothing had moved yet
        for move in reversed(_MOVES.validate_json(journal.read_bytes())):
            source, target = (out / path for path in move)
            inside = all(p.parent.resolve().is_relative_to(out.resolve()) for p in (source, target))
            if inside and _is_there(target) and not _is_there(source):
                target.rename(source)
    journal.unlink()


def _is_there(path: Path) -> bool:
    return path.is_symlink() or path.exists()


def _remove_abandoned(home: Path) -> None:
    """Remove what killed writers left. A staging folder is locked before anything is put in it."""
    for staging in home.glob(f"{_STAGING}*"):
        with suppress(OSError, Timeout):
            if names_in(staging):
                with FileLock(staging / _LOCK, timeout=0):
                    pass
                _remove(staging)


def _remove(staging: Path) -> None:
    """Remove a staging folder, unless it still holds files that have to be moved back."""
    if not (staging / _JOURNAL).exists():
        shutil.rmtree(staging, ignore_errors=True)
