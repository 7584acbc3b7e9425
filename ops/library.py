"""The CPU kernel library that was built when the package was installed."""

import ctypes
import itertools
from functools import cache
from importlib import metadata
from pathlib import Path

LIBRARY_FILE = "liblowering_cpu.so"


@cache
def library_path() -> Path | None:
    """None if there was no compiler. It is looked up, as an editable install keeps it elsewhere."""
    path = Path(str(metadata.distribution("lowering").locate_file(f"lowering/ops/{LIBRARY_FILE}")))
    return path if path.exists() else None


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that the library can run on this processor, fastest first."""
    if (path := library_path()) is None:
        return ()
    name = ctypes.CDLL(str(path)).LoweringInstructionSet
    name.argtypes, name.restype = [ctypes.c_size_t], ctypes.c_char_p
    return tuple(
        found.decode() for found in itertools.takewhile(bool, map(name, itertools.count()))
    )
