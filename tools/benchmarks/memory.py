"""Peak memory. This loads no engine, so it counts nothing of ours against a peer."""

import resource
import sys
from pathlib import Path


def peak_memory() -> int:
    """This process's highest resident size in bytes, mapped weights included."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # There, getrusage would count the parent's memory too.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])
