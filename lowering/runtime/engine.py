"""An export, loaded into onnxruntime with or without our kernels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from lowering.choices import Provider, check_choice
from lowering.errors import LoweringError, refuse
from lowering.machine import available_memory, thread_count
from lowering.ops.library import instruction_sets, library_path
from lowering.runtime import cuda
from lowering.runtime.forking import fork_safe
from lowering.runtime.pool import Pool
from lowering.storage.integrity import refuse_if_replaced
from lowering.storage.interface import Interface
from lowering.storage.manifest import MANIFEST_FILE, MODEL_FILE, WEIGHTS_FILE, Manifest
from lowering.storage.provider_options import CUDA_OPTIONS
from lowering.text.tokenizer import require_unicode

_ERRORS_ONLY, _SILENT = 3, 4
# How long an idle thread waits for work before it sleeps. onnxruntime's default is so long that it
# takes a busy machine's cores from other sessions. Its own kernels leave longer gaps than ours.
_SPIN_MICROSECONDS, _SPIN_MICROSECONDS_WITHOUT_KERNELS = 20, 100
# Each status has a class of its own. A message that quotes a damaged name fails to decode.
_NATIVE_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    UnicodeDecodeError,
    *(
        kind
        for kind in vars(native).values()
        if isinstance(kind, type) and issubclass(kind, Exception)
    ),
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
    def interface(self) -> Interface:
        return self.manifest.interface

    @cached_property
    def has_rings(self) -> bool:
        return bool(self.interface.rings)

    @cached_property
    def pool(self) -> Pool:
        """The pages of all this session's caches. Threads that race to make it get the same one."""
        pool: Pool = vars(self).setdefault("pool", Pool(self.inference, self.interface))
        return pool

    @property
    def updates_in_place(self) -> bool:
        """Whether a run writes its KV caches where it reads them.

        Kernels can, whether ours or onnxruntime's. An op's body of standard ops cannot.
        """
        return self.interface.fixed_size_caches and (self.kernels or not self.interface.own_ops)


def session_options(provider: str = "cpu") -> onnxruntime.SessionOptions:
    """Options that make a plain `onnxruntime.InferenceSession` run our kernels on that provider."""
    options = _plain_options(provider)
    _add_kernels(options, provider)
    return options


def provider_list(provider: str) -> list[Any]:
    return [(cuda.PROVIDER, CUDA_OPTIONS) if provider == "cuda" else "CPUExecutionProvider"]


def load_engine(
    folder: Path, manifest: Manifest, provider: str | None, threads: int | None, kernels: bool
) -> Engine:
    """Load an export. With no provider, it runs on the one that it was made for."""
    interface = manifest.interface
    provider = provider or interface.provider
    options = _plain_options(provider, threads)
    options.log_severity_level = _SILENT  # errors are raised, so logging them says it twice
    _check_provider(folder, manifest, provider, kernels)
    kernels = kernels and interface.own_ops and provider == interface.provider
    kernels = kernels and _add_kernels(options, provider)
    spin = _SPIN_MICROSECONDS if kernels else _SPIN_MICROSECONDS_WITHOUT_KERNELS
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(spin))
    if not kernels:
        _check_unpacking_fits(folder, manifest)
    path = folder.absolute() / MODEL_FILE  # a forked worker may have moved to another folder
    require_unicode(str(path), f"{folder}: onnxruntime cannot open it, as its path")

    def load() -> onnxruntime.InferenceSession:
        with reporting(folder / MODEL_FILE):
            inference = onnxruntime.InferenceSession(
                path, options, provider_list(provider), enable_fallback=False
            )
        refuse_if_replaced(path.parent, manifest)
        return inference

    inference = fork_safe(load, options.intra_op_num_threads)
    engine = Engine(path.parent, manifest, inference, provider, kernels)
    _check_graph(engine)
    return engine


@contextmanager
def reporting(origin: object) -> Iterator[None]:
    """Turn onnxruntime's errors, which share no base class, into ours."""
    try:
        yield
    except _NATIVE_ERRORS as error:
        raise LoweringError(f"{origin}: {error}") from error


def _plain_options(provider: str, threads: int | None = None) -> onnxruntime.SessionOptions:
    check_choice("provider", provider, Provider)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count(threads)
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
    if provider == "cuda" and not (manifest.interface.provider == provider and kernels):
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


def _check_graph(engine: Engine) -> None:
    """Refuse a manifest that describes another graph, since caches are sized by the manifest."""
    interface, inference = engine.interface, engine.inference
    with reporting(engine.folder / MODEL_FILE):
        inputs = (*inference.get_inputs(), *inference.get_overridable_initializers())
        shapes = {one.name: one.shape for one in inputs}
        outputs = {one.name: one.shape for one in inference.get_outputs()}
    caches = {name: [one.heads, one.head_width] for one in interface.caches for name in one.names}
    for one in interface.caches:
        caches |= {name: [one.heads, one.head_width + 1] for name in one.code_names}
    agreed = {
        "inputs": shapes.keys() == {*interface.inputs, *caches},
        "caches": caches and all(shapes.get(name, [])[1::2] == caches[name] for name in caches),
        "vocabulary": outputs.get("logits", [])[2:] == [interface.vocabulary_size],
    }
    faults = (f"does not agree with {MODEL_FILE} on the {x}" for x in agreed if not agreed[x])
    refuse(engine.folder / MANIFEST_FILE, faults)


def _check_unpacking_fits(folder: Path, manifest: Manifest) -> None:
    """With only standard ops, onnxruntime unpacks each matrix to float32 as it loads."""
    interface, stored = manifest.interface, manifest.files.get(WEIGHTS_FILE, 0)
    parameters = interface.parameter_count
    quantized, advice = stored < 2 * parameters, "the target 'ort' needs no unpacking"
    # The peak bytes for each weight, as measured. Embedded bodies unpack again for each loop.
    if interface.provider == "cuda":
        needed, advice = min(5 * parameters, 3 * stored), "it is made for the provider 'cuda'"
    elif interface.own_ops:
        needed = parameters * interface.loop_count * (50 if quantized else 12)
    elif not interface.fixed_size_caches:
        needed = parameters * (24 if quantized else 4)
    else:
        return  # onnxruntime's contrib ops read the matrices as they are stored
    if needed > (available := available_memory()):
        raise LoweringError(
            f"{folder}: without our kernels this model needs about {needed / 1e9:.1f} GB of "
            f"memory, and {available / 1e9:.1f} GB is available; {advice}"
        )
