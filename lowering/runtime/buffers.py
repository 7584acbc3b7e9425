"""One cache's memory, [batch, heads, slots, head_width], on the host or on the GPU."""

import ctypes
import math
import weakref
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.ops.library import cuda_library

# ONNX's number for each type, and its size.
_ELEMENTS = {"tensor(float)": (1, 4), "tensor(float16)": (10, 2), "tensor(bfloat16)": (16, 2)}


@dataclass(frozen=True)
class HostBuffer:
    array: NDArray[Any]

    @classmethod
    def zeros(cls, shape: tuple[int, ...], declared: str) -> Self:
        return cls(np.zeros(shape, f"f{_ELEMENTS[declared][1]}"))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def resized(self, slots: int) -> "HostBuffer":
        batch, heads, used, head_width = self.shape
        array = np.zeros((batch, heads, slots, head_width), self.array.dtype)
        array[:, :, :used] = self.array[:, :, :slots]
        return HostBuffer(array)

    def rows(self, rows: list[int]) -> "HostBuffer":
        return HostBuffer(self.array[rows])

    def memory(self) -> tuple[Any, ...]:
        """Describe the buffer as an I/O binding takes it. The caller keeps the buffer alive."""
        return "cpu", 0, self.array.dtype, self.shape, self.array.ctypes.data


@dataclass(frozen=True)
class DeviceBuffer:
    """A cache's buffer in GPU memory. Its contents never pass through the host."""

    shape: tuple[int, ...]
    declared: str
    address: int

    @classmethod
    def zeros(cls, shape: tuple[int, ...], declared: str) -> Self:
        library, address = cuda_library(), ctypes.c_void_p()
        if size := math.prod(shape) * _ELEMENTS[declared][1]:
            _check(library.LoweringAllocateZeros(ctypes.byref(address), size))
        buffer = cls(shape, declared, address.value or 0)
        weakref.finalize(buffer, library.LoweringFree, address).atexit = False
        return buffer

    def resized(self, slots: int) -> "DeviceBuffer":
        batch, heads, _, head_width = self.shape
        new = self.zeros((batch, heads, slots, head_width), self.declared)
        size, new_size = self._stride(1), new._stride(1)
        _copy(new.address, new_size, self.address, size, min(size, new_size), batch * heads)
        _check(cuda_library().LoweringWait())
        return new

    def rows(self, rows: list[int]) -> "DeviceBuffer":
        new = self.zeros((len(rows), *self.shape[1:]), self.declared)
        stride, size, heads = self._stride(0), self._stride(1), self.shape[1]
        for place, row in enumerate(rows):
            _copy(
                new.address + place * stride, size, self.address + row * stride, size, size, heads
            )
        _check(cuda_library().LoweringWait())
        return new

    def memory(self) -> tuple[Any, ...]:
        return "cuda", 0, _ELEMENTS[self.declared][0], self.shape, self.address

    def _stride(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :]) * _ELEMENTS[self.declared][1]


def _copy(*arguments: int) -> None:
    _check(cuda_library().LoweringCopy(*arguments, None))


def _check(error: bytes | None) -> None:
    if error:
        raise LoweringError(f"the GPU could not hold the cache: {error.decode()}")
