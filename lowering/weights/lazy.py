"""Weights as lazy recipes. Nothing is read until the writer streams them, a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.weights.layouts import Layout, Quantized
from lowering.weights.rotated import RotatedLayout, RotatedRows, rotate

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_PIECE_ELEMENTS = 1 << 20  # small enough for each step of a recipe to stay in cache


@dataclass(frozen=True)
class Quantization:
    """The codes that a quantized matrix is stored as."""

    layout: Layout
    rows: Callable[[int, int], Quantized]


@dataclass(frozen=True)
class Rotation:
    """The codes that a rotated matrix is stored as."""

    layout: RotatedLayout
    rows: Callable[[int, int], RotatedRows]
    balance: "Weight"
    """The matrices that multiply one input share it."""


@dataclass(frozen=True)
class Weight:
    """A tensor that can be read in slices of its first axis."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rows: Callable[[int, int], NDArray[Any]]
    """(start, stop) -> those rows, for 0 <= start < stop <= shape[0]."""
    quantization: Quantization | None = None
    """If there is one, `rows` gives its values as float32."""
    rotation: Rotation | None = None
    """Likewise. A matrix has at most one of the two."""

    @staticmethod
    def quantized(shape: tuple[int, ...], quantization: Quantization) -> "Weight":
        def rows(start: int, stop: int) -> NDArray[np.float32]:
            return quantization.rows(start, stop).dequantized()

        return Weight(shape, FLOAT32, rows, quantization)

    @staticmethod
    def rotated(shape: tuple[int, ...], rotation: Rotation) -> "Weight":
        def rows(start: int, stop: int) -> NDArray[Any]:
            values = rotate(rotation.rows(start, stop).dequantized(), rotation.layout.span)
            values *= rotation.balance.whole()
            return values

        return Weight(shape, FLOAT32, rows, rotation=rotation)

    @staticmethod
    def computed(shape: tuple[int, ...], compute: Callable[[], NDArray[Any]]) -> "Weight":
        """Make a small float32 weight that is worked out whole, when it is first read."""
        whole = cache(compute)
        return Weight(shape, FLOAT32, lambda start, stop: whole()[start:stop])

    @property
    def nbytes(self) -> int:
        """As it is stored."""
        if (codes := self.quantization or self.rotation) is None:
            return math.prod(self.shape) * self.dtype.itemsize
        return math.prod(self.shape) // codes.layout.span * codes.layout.span_bytes

    @property
    def is_float32(self) -> bool:
        """As it is stored."""
        return self.dtype == FLOAT32 and not (self.quantization or self.rotation)

    def whole(self) -> NDArray[Any]:
        return self.rows(0, self.shape[0])

    def pieces(self) -> Iterator[NDArray[Any]]:
        step = max(1, _PIECE_ELEMENTS // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            yield self.rows(start, min(start + step, self.shape[0]))

    def mapped(
        self, convert: Callable[[NDArray[Any]], NDArray[Any]], dtype: np.dtype[Any]
    ) -> "Weight":
        """The same shape, unquantized, with `convert` applied to whichever rows are read."""
        return Weight(self.shape, dtype, lambda start, stop: convert(self.rows(start, stop)))

    def section(self, first: int, count: int) -> "Weight":
        """Give `count` of the rows, with their codes if they have any."""
        shape = count, *self.shape[1:]
        if (codes := self.quantization) is None:
            return Weight(
                shape, self.dtype, lambda start, stop: self.rows(first + start, first + stop)
            )
        moved = Quantization(
            codes.layout, lambda start, stop: codes.rows(first + start, first + stop)
        )
        return Weight.quantized(shape, moved)

    def widened(self) -> "Weight":
        return self.mapped(lambda values: values.astype(FLOAT32, copy=False), FLOAT32)


def all_finite(values: NDArray[Any]) -> bool:
    """Test the exponent bits: for 16-bit types this is many times faster than `np.isfinite`."""
    bits = np.dtype(f"u{values.itemsize}")
    magnitudes = values.view(bits) & (np.iinfo(bits).max >> 1)
    return bool(magnitudes.max() < np.array(np.inf, values.dtype).view(bits))


class WeightTensor(ir.LazyTensor):
    """A Weight as the value of a graph's initializer."""

    def __init__(self, weight: Weight) -> None:
        dtype = ir.DataType.from_numpy(weight.dtype)
        super().__init__(lambda: ir.Tensor(weight.whole()), dtype, ir.Shape(weight.shape))
        self.weight = weight

    def tofile(self, file: BinaryIO) -> None:
        for piece in self.weight.pieces():
            file.write(np.ascontiguousarray(piece).view(np.uint8).data)
