"""An output folder appears whole or not at all, and nothing of the user's is ever replaced."""

import os
import platform
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from lowering.manifest import MANIFEST_FILE, MODEL_FILE, read_contents
from lowering.passes.errors import LoweringError

_STAGING = re.compile(r"\.lowering-partial-(\d+)-[0-9a-f]{32}-(.*)")


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoweringError(f"{out} could not be written: {error}") from None


def check_destination(out: Path, force: bool) -> None:
    with _writing(out):
        _replaceable(out, force)


def _replaceable(out: Path, force: bool) -> set[str]:
    """The files of an earlier export in `out` that may be replaced, or a refusal."""
    if not out.is_dir():
        if out.exists() or out.is_symlink():
            raise LoweringError(f"{out} exists, and is not a folder")
        return set()
    present = {path.name for path in out.iterdir() if not _STAGING.fullmatch(path.name)}
    if not present:
        return set()
    if MANIFEST_FILE not in present:
        raise LoweringError(f"{out} is not empty and is not an earlier export; name another folder")
    if not force:
        raise LoweringError(f"{out} holds an earlier export; pass --force to replace it")
    return {
        name
        for name in present & {MANIFEST_FILE, *read_contents(out).files}
        if (out / name).is_file()
    }


@contextmanager
def staged(out: Path, force: bool, size: int) -> Iterator[Path]:
    """A hidden folder to write about `size` bytes in. Its files become `out` if all goes well."""
    # An existing folder may be a mount point, and a rename does not cross file systems.
    home = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.is_dir())
    staging = home / f".lowering-partial-{os.getpid()}-{uuid.uuid4().hex}-{platform.node()}"
    with _writing(out), ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
        _remove_abandoned(home)
        if size > (free := shutil.disk_usage(home).free):
            raise LoweringError(f"{out}: {size:,} bytes are needed, and the disk has {free:,} free")
        staging.mkdir()
        yield staging
        if out.is_dir():
            _move_files(staging, out, _replaceable(out, force))
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(out)


def _remove_abandoned(home: Path) -> None:
    """An export that was killed could not clean up after itself."""
    for path in home.iterdir():
        match = _STAGING.fullmatch(path.name)
        if match and match[2] == platform.node() and not psutil.pid_exists(int(match[1])):
            shutil.rmtree(path, ignore_errors=True)


def _move_files(staging: Path, out: Path, earlier: set[str]) -> None:
    new = {path.name for path in staging.iterdir()}
    for name in sorted(new - earlier):
        if os.path.lexists(out / name):
            raise LoweringError(
                f"{out / name} is not an earlier export's file, so it is not replaced"
            )
    # The model leaves first and arrives last, so it never meets another export's weights. The
    # manifest does the opposite, so that --force can finish a swap that was killed.
    retired = staging / "retired"
    retired.mkdir()
    leaving = sorted(earlier, key=lambda name: (name != MODEL_FILE, name == MANIFEST_FILE))
    arriving = sorted(new, key=lambda name: (name == MODEL_FILE, name != MANIFEST_FILE))
    moves = [(out / name, retired / name) for name in leaving]
    moves += [(staging / name, out / name) for name in arriving]
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if not source.exists():
                destination.rename(source)
        raise
