"""Peak memory, and a process to measure it in. No engine is loaded, to count against a peer."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

_Result = TypeVar("_Result")


def peak_memory() -> int:
    """This process's highest resident size in bytes, mapped weights included."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # There, getrusage would count the parent's memory too.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def peak_memory_of_children() -> int:
    """The highest resident size in bytes of the programs that this process has run."""
    unit = 1024 if sys.platform == "linux" else 1
    return unit * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss


def in_fresh_process(work: Callable[[], _Result]) -> _Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()
