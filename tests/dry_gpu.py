"""The dry GPU: CUDA libraries that compute nothing, built by tests/cuda/dry_gpu/build.

Its journal has a line for each of these, where STREAM is a number and 0 is the default stream:

    launch MANGLED_NAME STREAM
    product CUBLAS_FUNCTION M N K STREAM        (cublasLtMatmul has only its name)
    copy host->device BYTES async STREAM        (or another direction, or sync)
    memset BYTES STREAM
    allocate BYTES
    free BYTES
    synchronize STREAM                          (or device, or event)
    begin_capture STREAM
    end_capture STREAM
    graph_launch STREAM
    error CUDA_ERROR_NAME KERNEL_OR_CALL

Captured work is journalled once, as it is captured.
"""

import ctypes

try:
    _take_journal = ctypes.CDLL("libcuda.so.1").DryGpuTakeJournal
    _take_journal.restype = ctypes.c_char_p
    PRESENT = True
except (OSError, AttributeError):
    PRESENT = False


def journal():
    """Returns the lines written since the last call."""
    return _take_journal().decode().splitlines()
