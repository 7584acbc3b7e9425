"""An export, loaded into onnxruntime with or without our kernels."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import onnxruntime
import psutil
from onnxruntime.capi import onnxruntime_pybind11_state as native

from lowering.manifest import MODEL_FILE, WEIGHTS_FILE, Manifest, read_manifest
from lowering.ops.library import instruction_sets, library_path
from lowering.passes.choices import check_choice
from lowering.passes.errors import LoweringError
from lowering.runtime import cuda
from lowering.targets import CUDA_OPTIONS, TARGETS, Provider, Target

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
    provider: str
    kernels: bool
    """Whether our kernels run, and not the bodies."""

    @property
    def target(self) -> Target:
        return TARGETS[self.manifest.target]

    @cached_property
    def rings(self) -> dict[int, int]:
        return self.target.rings(self.manifest.spec)

    @property
    def updates_in_place(self) -> bool:
        """Kernels, ours or onnxruntime's, can write a cache where they read it. Bodies cannot."""
        return self.kernels or self.target.only_stock_ops


def session_options(provider: str = "cpu") -> onnxruntime.SessionOptions:
    """Options that make a plain `onnxruntime.InferenceSession` run our kernels on that provider."""
    options = _plain_options(provider)
    _add_kernels(options, provider)
    return options


def provider_list(provider: str) -> list[Any]:
    return [(cuda.PROVIDER, CUDA_OPTIONS) if provider == "cuda" else "CPUExecutionProvider"]


def load_engine(folder: Path, provider: str | None, threads: int | None, kernels: bool) -> Engine:
    """With no provider, on the one that the export was made for."""
    manifest = read_manifest(folder)
    target = TARGETS[manifest.target]
    provider = provider or target.provider
    options = _plain_options(provider)
    options.intra_op_num_threads = thread_count(threads)
    options.log_severity_level = _SILENT  # errors are raised, so logging them says it twice
    _check_provider(folder, manifest, provider, kernels)
    kernels = kernels and target.own_ops and provider == target.provider
    kernels = kernels and _add_kernels(options, provider)
    if not (kernels or target.only_stock_ops):
        _check_unpacking_fits(folder, manifest)
    with reporting(folder / MODEL_FILE):
        inference = onnxruntime.InferenceSession(
            folder / MODEL_FILE, options, provider_list(provider), enable_fallback=False
        )
    return Engine(folder, manifest, inference, provider, kernels)


@contextmanager
def reporting(origin: object) -> Iterator[None]:
    """Turn onnxruntime's errors, which share no base class, into ours."""
    try:
        yield
    except _NATIVE_ERRORS as error:
        raise LoweringError(f"{origin}: {error}") from error


def _plain_options(provider: str) -> onnxruntime.SessionOptions:
    check_choice("provider", provider, Provider)
    options = onnxruntime.SessionOptions()
    if provider == "cuda":
        cuda.require_cuda()
        # The arena grows by doubling, and weights in it could leave no room for the caches.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    # A pattern is kept for each set of input shapes, and the mask is longer at every step.
    options.enable_mem_pattern = False
    # onnxruntime warns of each optional input, for having a default.
    options.log_severity_level = _ERRORS_ONLY
    return options


def _check_provider(folder: Path, manifest: Manifest, provider: str, kernels: bool) -> None:
    if provider == "cuda" and not (TARGETS[manifest.target].provider == provider and kernels):
        raise LoweringError(
            f"{folder}: part of this model would run on the CPU; the provider 'cuda' takes an "
            "export for the target 'cuda', with kernels=True"
        )
    if provider == "cpu" and manifest.activations == "bfloat16":
        raise LoweringError(
            f"{folder} computes in bfloat16, which the provider 'cpu' has no kernels for; run it "
            "on 'cuda', or export it with the precision fp16 or fp32"
        )


def _add_kernels(options: onnxruntime.SessionOptions, provider: str) -> bool:
    if provider == "cpu" and not instruction_sets():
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
    with reporting(library_path(provider)):
        options.register_custom_ops_library(str(library_path(provider)))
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
    target, stored = TARGETS[manifest.target], manifest.files.get(WEIGHTS_FILE, 0)
    quantized, advice = stored < 2 * parameters, "the target 'ort' needs no unpacking"
    # The peak bytes for each weight, as measured. Embedded bodies unpack again for each loop.
    if target.on_device:
        needed, advice = min(5 * parameters, 3 * stored), "it is made for the provider 'cuda'"
    elif target.own_ops:
        needed = parameters * loops * (50 if quantized else 12)
    else:
        needed = parameters * (24 if quantized else 4)
    if needed > (available := psutil.virtual_memory().available):
        raise LoweringError(
            f"{folder}: without our kernels this model needs about {needed / 1e9:.1f} GB of "
            f"memory, and {available / 1e9:.1f} GB is available; {advice}"
        )
