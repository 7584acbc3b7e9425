"""Whether an export's files are the ones that its manifest describes."""

from collections.abc import Iterator
from pathlib import Path

from lowering.errors import LoweringError, refuse
from lowering.ops.library import library_file
from lowering.storage.checksums import file_checksum, sample_checksum
from lowering.storage.manifest import (
    GENAI_FILE,
    MODEL_FILE,
    WEIGHTS_FILE,
    Contents,
    Manifest,
    read_manifest,
)
from lowering.text.files import reading


def open_export(folder: Path) -> Manifest:
    """Read the manifest, and refuse an export that is incomplete or damaged. This is quick."""
    manifest = read_manifest(folder)
    refuse(folder, missing_files(folder, manifest))
    refuse(folder, damaged_files(folder, manifest))
    return manifest


def missing_files(folder: Path, manifest: Manifest) -> Iterator[str]:
    """Name each absent file that bears on the result. Those for onnxruntime-genai do not."""
    for name in sorted({MODEL_FILE, *manifest.files} - _for_genai(manifest)):
        with reading(folder / name):
            if not (folder / name).is_file():
                yield f"{name} is missing"


def damaged_files(folder: Path, contents: Contents) -> Iterator[str]:
    """Name the graph or the weights if they have changed. Users may edit the other files."""
    for name in (MODEL_FILE, WEIGHTS_FILE):
        if name in contents.files and (change := change_in(folder, contents, name)):
            yield f"{name} {change}; copy it or export it again"


def change_in(folder: Path, contents: Contents, name: str) -> str | None:
    """Say how a listed file differs from what was written. The weights are only sampled."""
    path, written = folder / name, contents.files[name]
    recorded, checksum = contents.checksums.get(name), file_checksum
    if name == WEIGHTS_FILE:
        recorded, checksum = contents.weights_sample, sample_checksum
    with reading(path):
        if (size := path.stat().st_size) != written:
            return f"has {size:,} bytes, but {written:,} were written"
        if recorded and checksum(path) != recorded:
            return "is damaged, or is another export's: its checksum is not the recorded one"
    return None


def refuse_if_replaced(folder: Path, manifest: Manifest) -> None:
    """Call this after reading more of an open export, which `--force` may have replaced since."""
    refreshed = dict.fromkeys(_for_genai(manifest), True)
    ignored = {"files": refreshed, "checksums": refreshed}
    if read_manifest(folder).model_dump(exclude=ignored) != manifest.model_dump(exclude=ignored):
        raise LoweringError(f"{folder} was replaced by another export after it was opened")


def _for_genai(manifest: Manifest) -> set[str]:
    return {GENAI_FILE, library_file(manifest.interface.provider)}
