"""What an export may replace in its folder. Nothing of the user's is ever lost."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from lowering.errors import LoweringError
from lowering.storage.integrity import change_in
from lowering.storage.manifest import MANIFEST_FILE, MODEL_FILE, WEIGHTS_FILE, read_contents
from lowering.storage.staging import Move, held, names_in, staged, writing
from lowering.text.collect import TEXT_FILES

_COARSEST_CLOCK_SECONDS = 2


def check_destination(out: Path, force: bool) -> None:
    """Refuse, before any work is done, a folder that the export could not go in."""
    with writing(out):
        if out.is_dir():
            with held(out):
                _earlier_files(out, force)
        elif out.exists() or out.is_symlink():
            raise LoweringError(f"{out} exists, and is not a folder")


@contextmanager
def export_folder(out: Path, force: bool, size: int) -> Iterator[Path]:
    """Give a folder to write about `size` bytes in. Its files replace any earlier export's."""
    set_aside: list[Path] = []

    def swap(new: Path, retired: Path) -> list[Move]:
        earlier, arriving = _earlier_files(out, force), names_in(new)
        for name in sorted(arriving & names_in(out) - earlier):
            raise LoweringError(
                f"{out / name} is not an earlier export's file, so it is not replaced"
            )
        destinations = dict.fromkeys(earlier, retired)
        if users := _users_files(out, earlier):
            kept = next(name for n in count(1) if (name := f"replaced-{n}") not in names_in(out))
            (new / kept).mkdir()
            arriving.add(kept)
            destinations |= dict.fromkeys(users, new / kept)
            set_aside.extend(out / kept / name for name in sorted(users))
        # The model leaves first and arrives last, so no reader finds it among another's files.
        return [
            *((out / n, destinations[n] / n) for n in sorted(destinations, key=MODEL_FILE.__ne__)),
            *((new / n, out / n) for n in sorted(arriving, key=MODEL_FILE.__eq__)),
        ]

    with staged(out, size, swap) as new:
        yield new
    for path in set_aside:
        warnings.warn(
            f"your {path.name} belonged with the earlier export, so it was moved to {path}",
            stacklevel=1,
        )


def _earlier_files(out: Path, force: bool) -> set[str]:
    """Return the files of an earlier export in `out` that may be replaced, or refuse."""
    if not (present := names_in(out)):
        return set()
    if MANIFEST_FILE not in present:
        raise LoweringError(f"{out} is not empty and is not an earlier export; name another folder")
    if not force:
        raise LoweringError(f"{out} holds an earlier export; pass --force to replace it")
    listed = present & {MANIFEST_FILE, *read_contents(out).files}
    return {name for name in listed if (out / name).is_file()}


def _users_files(out: Path, earlier: set[str]) -> set[str]:
    """Return the files that the user edited, and those they added that would govern a new model."""
    if not earlier:
        return set()
    contents, model = read_contents(out), earlier & {MODEL_FILE, WEIGHTS_FILE}
    # Where no checksum was recorded, a file's time tells. The manifest was written last.
    finished = (out / MANIFEST_FILE).stat().st_mtime + _COARSEST_CLOCK_SECONDS
    edited = {
        name
        for name in earlier - {MANIFEST_FILE}
        if change_in(out, contents, name)
        or (name not in contents.checksums and (out / name).stat().st_mtime > finished)
    }
    if edited & model:
        edited |= model  # neither is of use without the other
    return edited | (names_in(out) & {Path(name).parts[0] for name in TEXT_FILES}) - earlier
