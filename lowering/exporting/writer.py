"""Stream a lowered model's weights, and write its graph."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from lowering.machine import thread_count
from lowering.storage.checksums import Checksum, joined_checksum
from lowering.storage.manifest import MODEL_FILE, WEIGHTS_FILE

Progress = Callable[[int, int], None]
"""Is told the bytes written so far, and their total."""

_MOST_THREADS = 8


def weight_bytes(model: ir.Model) -> int:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def write_model(model: ir.Model, folder: Path, progress: Progress) -> str:
    """Write the graph and its weights, and return the checksum of the weights."""
    total, written = weight_bytes(model), 0
    placed: dict[int, _SummedTensor] = {}

    def starting(tensor: Any, place: ir.external_data.CallbackInfo) -> None:
        nonlocal written
        progress(written, total)
        written += tensor.nbytes
        placed[place.offset] = tensor

    for value in model.graph.initializers.values():
        value.const_value = _SummedTensor(value.const_value)
    # The threads are ours: more of them inside NumPy's products would only spin.
    with threadpool_limits(1):
        ir.save(
            model,
            folder / MODEL_FILE,
            external_data=WEIGHTS_FILE,
            callback=starting,
            max_workers=min(thread_count(), _MOST_THREADS),
            max_in_flight_bytes=total + 1,  # each thread holds one piece, never a whole tensor
            alignment=4096,  # weights are mapped, so this aligns the kernels' loads
            align_threshold=0,
        )
    progress(total, total)
    return _seal(folder / WEIGHTS_FILE, placed)


def _seal(path: Path, placed: "dict[int, _SummedTensor]") -> str:
    offsets = sorted(placed)
    for start, end in pairwise(offsets):
        placed[start].checksum.update(bytes(end - start - placed[start].nbytes))
    checksum = joined_checksum(placed[offset].checksum for offset in offsets)
    with path.open("ab") as file:
        file.write(checksum.encode())
    return checksum


class _SummedTensor(ir.LazyTensor):
    """A tensor that takes the checksum of its bytes as they are written."""

    def __init__(self, tensor: Any) -> None:
        super().__init__(lambda: tensor, tensor.dtype, tensor.shape, name=tensor.name)
        self._source, self.checksum = tensor, Checksum()

    def tofile(self, file: BinaryIO) -> None:
        self._source.tofile(_SummingFile(file, self.checksum))


@dataclass(frozen=True)
class _SummingFile:
    file: BinaryIO
    checksum: Checksum

    def write(self, content: bytes) -> int:
        self.checksum.update(content)
        return self.file.write(content)
