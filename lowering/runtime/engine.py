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

from lowering.choices import check_choice
from lowering.errors import LoweringError, refuse
from lowering.machine import available_memory, thread_count
from lowering.ops.library import instruction_sets, library_path
from lowering.runtime import cuda
from lowering.runtime.forking import fork_safe
from lowering.storage.integrity import refuse_if_replaced
from lowering.storage.manifest import MANIFEST_FILE, MODEL_FILE, WEIGHTS_FILE, Manifest
from lowering.targets.records import CUDA_OPTIONS, TARGETS, Provider, Target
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
    def target(self) -> Target:
        return TARGETS[self.manifest.target]

    @cached_property
    def rings(self) -> dict[int, int]:
        return self.target.rings(self.manifest.spec)

    @cached_property
    def cache_names(self) -> dict[str, int]:
        """The ending of each cache's names in the graph, and its number."""
        numbers = range(len(self.manifest.spec.windows()))
        return {f"{number}.{half}": number for number in numbers for half in ("key", "value")}

    @property
    def updates_in_place(self) -> bool:
        """Kernels, ours or onnxruntime's, can write a cache where they read it. Bodies cannot."""
        return self.kernels or self.target.only_contrib_ops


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
    target = TARGETS[manifest.target]
    provider = provider or target.provider
    options = _plain_options(provider, threads)
    options.log_severity_level = _SILENT  # errors are raised, so logging them says it twice
    _check_provider(folder, manifest, provider, kernels)
    kernels = kernels and target.own_ops and provider == target.provider
    kernels = kernels and _add_kernels(options, provider)
    spin = _SPIN_MICROSECONDS if kernels else _SPIN_MICROSECONDS_WITHOUT_KERNELS
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(spin))
    if not (kernels or target.only_contrib_ops):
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


def _check_graph(engine: Engine) -> None:
    """Refuse a manifest that describes another graph, since caches are sized by the manifest."""
    spec, inference = engine.manifest.spec, engine.inference
    with reporting(engine.folder / MODEL_FILE):
        shapes = {
            one.name: one.shape for one in (*inference.get_inputs(), *inference.get_outputs())
        }
        optional = {one.name for one in inference.get_overridable_initializers()}
    caches = {
        name: tuple(shape[1::2]) for name, shape in shapes.items() if name.startswith("past_")
    }
    names = [f"past_key_values.{name}" for name in engine.cache_names]
    agreed = {
        "caches": caches == dict.fromkeys(names, (spec.key_value_head_count, spec.width_per_head)),
        "vocabulary": shapes.get("logits", [])[2:] == [spec.vocabulary_size],
        "target": ("logit_count" in optional) == engine.target.in_place_cache,
    }
    faults = (f"does not agree with {MODEL_FILE} on the {x}" for x in agreed if not agreed[x])
    refuse(engine.folder / MANIFEST_FILE, faults)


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
    if needed > (available := available_memory()):
        raise LoweringError(
            f"{folder}: without our kernels this model needs about {needed / 1e9:.1f} GB of "
            f"memory, and {available / 1e9:.1f} GB is available; {advice}"
        )
