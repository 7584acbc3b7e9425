"""The kernel libraries that were built when the package was installed."""

import ctypes
import itertools
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from functools import cache
from importlib import metadata
from pathlib import Path

_CUDA_MEMORY_FUNCTIONS: dict[str, list[type]] = {
    "LoweringCheckDevice": [],
    "LoweringAllocateZeros": [c_void_p, c_int64],
    "LoweringCopy": [c_void_p, c_int64, c_void_p, c_int64, c_int64, c_int64, c_void_p],
    "LoweringFree": [c_void_p],
    "LoweringWait": [],
}


def library_file(provider: str) -> str:
    return f"liblowering_{provider}.so"


@cache
def library_path(provider: str = "cpu") -> Path | None:
    """None if there was no compiler. It is looked up, as an editable install keeps it elsewhere."""
    installed = metadata.distribution("lowering")
    path = Path(str(installed.locate_file(f"lowering/ops/{library_file(provider)}")))
    return path if path.exists() else None


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that the CPU library can run on this processor, fastest first."""
    if (path := library_path()) is None:
        return ()
    name = ctypes.CDLL(str(path)).LoweringInstructionSet
    name.argtypes, name.restype = [c_size_t], c_char_p
    return tuple(
        found.decode() for found in itertools.takewhile(bool, map(name, itertools.count()))
    )


@cache
def cuda_library() -> ctypes.CDLL:
    """With the functions of kernels/cuda/memory.cu declared. Each returns None or a message."""
    library = ctypes.CDLL(str(library_path("cuda")))
    for name, parameters in _CUDA_MEMORY_FUNCTIONS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = parameters, c_char_p
    return library
