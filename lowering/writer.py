"""Stream a lowered model's weights, and write its graph."""

import os
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from lowering.manifest import MODEL_FILE, WEIGHTS_FILE

Progress = Callable[[int, int], None]
"""Is told the bytes written so far, and their total."""

_MOST_THREADS = 8


def weight_bytes(model: ir.Model) -> int:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def write_model(model: ir.Model, folder: Path, progress: Progress) -> None:
    total, written = weight_bytes(model), 0

    def starting(tensor: ir.TensorProtocol, _: object) -> None:
        nonlocal written
        progress(written, total)
        written += tensor.nbytes

    # The threads are ours: more of them inside NumPy's products would only spin.
    with threadpool_limits(1):
        ir.save(
            model,
            folder / MODEL_FILE,
            external_data=WEIGHTS_FILE,
            callback=starting,
            max_workers=min(os.cpu_count() or 1, _MOST_THREADS),
            max_in_flight_bytes=total + 1,  # each thread holds one piece, never a whole tensor
            alignment=4096,  # weights are mapped, so this aligns the kernels' loads
            align_threshold=0,
        )
    progress(total, total)
