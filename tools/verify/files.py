"""Every byte of an export's files, against the checksums that were taken as they were written."""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from lowering.storage.checksums import weights_checksum
from lowering.storage.integrity import change_in
from lowering.storage.manifest import MODEL_FILE, WEIGHTS_FILE, Manifest
from lowering.text.files import reading


def damaged_model_files(folder: Path, manifest: Manifest, graph: ir.Graph) -> Iterator[str]:
    """Say how the graph and the weights differ from what was written."""
    if MODEL_FILE in manifest.files and (change := change_in(folder, manifest, MODEL_FILE)):
        yield f"{MODEL_FILE} {change}"
    if WEIGHTS_FILE in manifest.files and (change := change_in(folder, manifest, WEIGHTS_FILE)):
        yield f"{WEIGHTS_FILE} {change}"
    elif recorded := manifest.checksums.get(WEIGHTS_FILE):
        tensors = (value.const_value for value in graph.initializers.values())
        offsets = [one.offset or 0 for one in tensors if isinstance(one, ir.ExternalTensor)]
        with reading(folder / WEIGHTS_FILE):
            if weights_checksum(folder / WEIGHTS_FILE, offsets) != recorded:
                yield f"{WEIGHTS_FILE} is damaged: its checksum is not the recorded one"


def changed_side_files(folder: Path, manifest: Manifest) -> Iterator[str]:
    """Say which of the other files are gone or have changed. Users may edit those."""
    for name in sorted(manifest.files.keys() - {MODEL_FILE, WEIGHTS_FILE}):
        if not (folder / name).is_file():
            yield f"{name} is missing"
        elif change_in(folder, manifest, name):
            yield f"{name} has changed since the export was made"
