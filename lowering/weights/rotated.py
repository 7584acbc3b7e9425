"""Rotated weights: the `cpu` target's own format, made for long sums in integers.

    matrix = rotate(scale * LEVELS[code]) * balance

`balance` has a number for each column. `rotate` mixes neighbouring columns by a Hadamard transform,
which leaves no weight or input far larger than the rest. So one scale can serve a whole span.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Bits = Literal[4, 5, 6, 8]
Floats = NDArray[np.float32]

SPANS = 256, 192, 128, 64, 32
LEVELS: dict[Bits, tuple[int, ...]] = {
    # These two are spaced for a normal distribution. They fit in 6 bits, which AVX2 needs.
    4: (-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 13, 17, 22, 29),
    5: (-23, -20, -17, -15, -13, *range(-11, 11), 12, 14, 16, 18, 21),
    6: tuple(range(-32, 32)),
    8: tuple(range(-128, 128)),
}


@dataclass(frozen=True)
class RotatedLayout:
    bits: Bits
    span: int
    """How many neighbours along a row share a bfloat16 scale. It is one of `SPANS`."""

    @property
    def span_bytes(self) -> int:
        return 2 + self.span * self.bits // 8


@dataclass(frozen=True)
class RotatedRows:
    layout: RotatedLayout
    codes: NDArray[np.uint8]
    """[rows, width], each below 2 ** bits."""
    scales: NDArray[ml_dtypes.bfloat16]
    """[rows, spans]"""

    def dequantized(self) -> Floats:
        """Return the values as they are stored, still rotated and balanced."""
        levels = np.array(LEVELS[self.layout.bits], np.float32).take(self.codes)
        by_span = levels.reshape(*self.scales.shape, -1) * self.scales.astype(np.float32)[..., None]
        return by_span.reshape(self.codes.shape)


def rotate(rows: Floats, span: int) -> Floats:
    """Mix each run of the largest power of two that divides the span. Doing it twice undoes it."""
    # The transform of a run is that of each sixteen in it, and then that across the sixteens.
    count = (span & -span) // 16
    within = rows.reshape(-1, 16) @ _hadamard(16)
    mixed: Floats = _hadamard(count) @ within.reshape(-1, count, 16)
    return mixed.reshape(rows.shape)


@cache
def _hadamard(size: int) -> Floats:
    numbers = np.arange(size)
    odd = np.bitwise_count(numbers[:, None] & numbers) % 2
    return np.array(np.where(odd, -1, 1) / size**0.5, np.float32)
