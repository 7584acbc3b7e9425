"""Running kernels in tests/ops/native/host.cc, whose command line is in LOWERING_KERNEL_HOST."""

import io
import math
import os
import shlex
import subprocess

import numpy as np
import onnx_ir as ir

COMMAND = shlex.split(os.environ.get("LOWERING_KERNEL_HOST", ""))


def trials(count):
    """How many of a test's random cases to run. Sanitizers and qemu are many times slower."""
    return math.ceil(count / 6) if COMMAND else count


def instruction_sets():
    return subprocess.run(COMMAND, capture_output=True, text=True, check=True).stdout.split()


def run_op(op, case):
    sent = b"".join(
        np.int64([ir.DataType.from_numpy(a.dtype), a.ndim, *a.shape, a.nbytes]).tobytes()
        + a.tobytes()
        for a in case.inputs
    )
    words = [str(word) for pair in case.attributes.items() for word in pair]
    result = subprocess.run([*COMMAND, op.name, *words], input=sent, capture_output=True)
    if result.returncode:
        raise RuntimeError(result.stderr.decode() or f"the host ended with {result.returncode}")

    received, outputs = io.BytesIO(result.stdout), []
    while header := received.read(16):
        element_type, rank = np.frombuffer(header, np.int64)
        *shape, size = np.frombuffer(received.read(8 * rank + 8), np.int64)
        dtype = ir.DataType(element_type).numpy()
        outputs.append(np.frombuffer(received.read(size), dtype).reshape(shape))
    return outputs
