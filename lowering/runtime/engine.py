"""An export, loaded into onnxruntime with or without our kernels."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import psutil
from onnxruntime.capi import onnxruntime_pybind11_state as native

from lowering.manifest import MODEL_FILE, WEIGHTS_FILE, Manifest, read_manifest
from lowering.ops.library import instruction_sets, library_path
from lowering.passes.errors import LoweringError
from lowering.targets import TARGETS, Target

_ERRORS_ONLY, _SILENT = 3, 4
_NATIVE_ERRORS = (
    RuntimeError,
    native.Fail,
    native.InvalidArgument,
    native.InvalidGraph,
    native.InvalidProtobuf,
    native.NoSuchFile,
    native.NotImplemented,
    native.RuntimeException,
)


@dataclass(frozen=True)
class Engine:
    folder: Path
    manifest: Manifest
    inference: onnxruntime.InferenceSession
    kernels: bool
    """Whether our kernels run, and not the bodies."""

    @property
    def target(self) -> Target:
        return TARGETS[self.manifest.target]

    @property
    def has_rings(self) -> bool:
        return self.target.rings and any(self.manifest.spec.windows())


def session_options(provider: str = "cpu") -> onnxruntime.SessionOptions:
    """Options that make a plain `onnxruntime.InferenceSession` run our kernels."""
    options = _plain_options(provider)
    _add_kernels(options)
    return options


def load_engine(folder: Path, provider: str, threads: int | None, kernels: bool) -> Engine:
    manifest = read_manifest(folder)
    options = _plain_options(provider)
    options.intra_op_num_threads = thread_count(threads)
    options.log_severity_level = _SILENT  # errors are raised, so logging them says it twice
    own_ops = TARGETS[manifest.target].own_ops
    kernels = kernels and own_ops and _add_kernels(options)
    if not kernels and not TARGETS[manifest.target].stock_ops:
        _check_unpacking_fits(folder, manifest)
    with reporting(folder / MODEL_FILE):
        inference = onnxruntime.InferenceSession(
            folder / MODEL_FILE, options, ["CPUExecutionProvider"], enable_fallback=False
        )
    return Engine(folder, manifest, inference, kernels)


@contextmanager
def reporting(origin: object) -> Iterator[None]:
    """Turn onnxruntime's errors, which share no base class, into ours."""
    try:
        yield
    except _NATIVE_ERRORS as error:
        raise LoweringError(f"{origin}: {error}") from error


def _plain_options(provider: str) -> onnxruntime.SessionOptions:
    if provider != "cpu":
        raise LoweringError(f"provider {provider!r} is not available; the only one is 'cpu'")
    options = onnxruntime.SessionOptions()
    # A pattern is kept for each set of input shapes, and the mask is longer at every step.
    options.enable_mem_pattern = False
    # onnxruntime warns of each optional input, for having a default.
    options.log_severity_level = _ERRORS_ONLY
    return options


def _add_kernels(options: onnxruntime.SessionOptions) -> bool:
    if not instruction_sets():
        cause = (
            "this processor lacks AVX2"
            if library_path()
            else "it was installed without a C++ compiler; install GCC or Clang and reinstall it"
        )
        warnings.warn(
            f"lowering is running the slower standard ops in place of its kernels, as {cause}",
            RuntimeWarning,
            stacklevel=3,
        )
        return False
    with reporting(library_path()):
        options.register_custom_ops_library(str(library_path()))
    return True


def thread_count(threads: int | None) -> int:
    """By default one for each physical core, as kernels leave a second thread nothing to use."""
    if threads is not None:
        if not (isinstance(threads, int) and 1 <= threads <= 1024):
            raise LoweringError(f"threads ({threads!r}) is not a whole number from 1 to 1024")
        return threads
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, psutil.cpu_count(logical=False) or allowed or 1)


def _check_unpacking_fits(folder: Path, manifest: Manifest) -> None:
    """With only standard ops, onnxruntime unpacks each matrix to float32 as it loads."""
    parameters, loops = manifest.spec.parameter_count(), manifest.spec.loop_count
    quantized = manifest.files.get(WEIGHTS_FILE, 0) < 2 * parameters
    # The peak bytes for each weight, as measured. Embedded bodies unpack again for each loop.
    if TARGETS[manifest.target].own_ops:
        needed = parameters * loops * (50 if quantized else 12)
    else:
        needed = parameters * (24 if quantized else 4)
    if needed > (available := psutil.virtual_memory().available):
        raise LoweringError(
            f"{folder}: without our kernels this model needs about {needed / 1e9:.1f} GB of "
            f"memory, and {available / 1e9:.1f} GB is available; the target 'ort' needs no "
            "unpacking"
        )
