"""Write the viewer's file, in place of none but an unchanged one of its own."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from lowering.errors import LoweringError
from lowering.storage.checksums import Checksum
from lowering.storage.staging import writing


def check_replaceable(out: Path, force: bool) -> None:
    with writing(out):
        if out.is_dir():
            raise LoweringError(f"{out} is a folder")
        if not out.absolute().parent.is_dir():
            raise LoweringError(f"{out}: no such folder")
        if os.path.lexists(out) and not (force or _is_signed(out)):
            raise LoweringError(
                f"{out} exists, and is not as `lowering view` wrote it; pass --force to replace it"
            )


def write_signed(out: Path, text: str, force: bool) -> None:
    """Write the text and a last line that holds its checksum. A failure changes nothing."""
    content = text.encode()
    with writing(out), TemporaryDirectory(prefix=".lowering-view-", dir=out.parent) as folder:
        (new := Path(folder, out.name)).write_bytes(content + _signature(out, content))
        check_replaceable(out, force)
        new.replace(out)


def _is_signed(out: Path) -> bool:
    if not out.is_file():
        return False
    written, length = out.read_bytes(), len(_signature(out, b""))
    return written[-length:] == _signature(out, written[:-length])


def _signature(out: Path, content: bytes) -> bytes:
    words = f"lowering view {Checksum(content).hexdigest()}"
    return (f"\n// {words}\n" if out.suffix.lower() == ".dot" else f"\n<!-- {words} -->\n").encode()
