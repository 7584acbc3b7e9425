"""Making sure that CUDA is really there. Left to itself, onnxruntime falls back to the CPU."""

import io
from contextlib import redirect_stdout
from functools import cache

import onnxruntime
from onnxruntime.datasets import get_example

from lowering.errors import LoweringError
from lowering.ops.library import cuda_library, library_path

PROVIDER = "CUDAExecutionProvider"

_INSTALL = (
    'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu[cuda,cudnn]"'
)


@cache
def require_cuda() -> None:
    if cause := _missing():
        raise LoweringError(f"the provider 'cuda' is not available, as {cause}")


def _missing() -> str | None:
    if PROVIDER not in onnxruntime.get_available_providers():
        return f"this onnxruntime is for the CPU alone; replace it: {_INSTALL}"
    if library_path("cuda") is None:
        return (
            "lowering was installed without nvcc; install the CUDA toolkit (12 or later), put nvcc "
            "on the PATH, and reinstall lowering with --no-cache-dir --no-deps --force-reinstall"
        )
    if error := cuda_library().LoweringCheckDevice():
        return (
            f"no GPU can be used ({error.decode()}); it takes an NVIDIA GPU of compute capability "
            "8.0 or later, and a driver for the CUDA version that lowering was built with"
        )
    with redirect_stdout(io.StringIO()):  # where it lists even optional libraries that it lacks
        onnxruntime.preload_dlls()
    try:
        probe = onnxruntime.InferenceSession(
            get_example("sigmoid.onnx"), providers=[PROVIDER], enable_fallback=False
        )
    except RuntimeError as error:
        return f"onnxruntime could not start it; it may need a newer NVIDIA driver: {error}"
    if PROVIDER not in probe.get_providers():
        return f"onnxruntime could not load NVIDIA's libraries; install them: {_INSTALL}"
    return None
