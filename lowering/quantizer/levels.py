"""Round rotated weights to their levels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.quantizer.groups import Floats, inverse
from lowering.weights.lazy import BFLOAT16, FLOAT32, Rotation, Weight, all_finite
from lowering.weights.rotated import LEVELS, Bits, RotatedLayout, RotatedRows, rotate

_STEP_ELEMENTS = 1 << 16  # the arrays stay in cache, and Python's overhead is small
# Where a span's peak is put, in multiples of the lowest level. These suit normal values best.
_REACH: dict[Bits, float] = {4: 1.07, 5: 1.01, 6: 1.01, 8: 1}
# A short span's error varies with its scale. At 64, the best of these takes 7% off it at 8 bits.
_STRETCHES, _LONGEST_SEARCHED_SPAN = (1, 1.008, 1.016), 64


def round_rotated(weight: Weight, layout: RotatedLayout, balance: Weight, name: str) -> Weight:
    """Give a matrix whose weights are balanced, rotated, and rounded each by itself."""

    def rows(start: int, stop: int) -> RotatedRows:
        source, factors = weight.rows(start, stop), 1 / balance.whole()
        codes = np.empty(source.shape, np.uint8)
        scales = np.empty((len(source), source.shape[1] // layout.span), BFLOAT16)
        step = max(_STEP_ELEMENTS // source.shape[1], 1)
        for first in range(0, len(source), step):
            part = slice(first, first + step)
            with np.errstate(over="ignore", invalid="ignore"):
                values = rotate(source[part].astype(FLOAT32) * factors, layout.span)
                scales[part] = span_scales(values, layout, name)
            by_span = values.reshape(*scales[part].shape, layout.span)
            by_span *= inverse(scales[part].astype(FLOAT32))[..., None]
            codes[part] = nearest_codes(LEVELS[layout.bits])(values)
        return RotatedRows(layout, codes, scales)

    return Weight.rotated(weight.shape, Rotation(layout, rows, balance))


def span_scales(values: Floats, layout: RotatedLayout, name: str) -> NDArray[Any]:
    """Choose each span's scale. Its sign puts the peak on the levels' longer, negative side."""
    spans = values.reshape(len(values), -1, layout.span)
    peaks = np.take_along_axis(spans, np.abs(spans).argmax(axis=2, keepdims=True), axis=2)[..., 0]
    scales = (peaks / (LEVELS[layout.bits][0] * _REACH[layout.bits])).astype(BFLOAT16)
    if layout.span <= _LONGEST_SEARCHED_SPAN and all_finite(scales):
        tried = np.multiply.outer(_STRETCHES, scales.astype(FLOAT32)).astype(BFLOAT16)
        errors = [_error(spans, one.astype(FLOAT32), LEVELS[layout.bits]) for one in tried]
        scales = np.choose(np.argmin(errors, axis=0), tried)
    if not all_finite(scales):
        raise LoweringError(f"weight {name} has values too large to quantize; use 'keep'")
    return scales


def _error(spans: Floats, scales: Floats, levels: tuple[int, ...]) -> Floats:
    """Give the length of each span's rounding error."""
    steps = spans * inverse(scales)[..., None]
    steps -= np.array(levels, FLOAT32).take(nearest_codes(levels)(steps.copy()))
    error: Floats = np.linalg.norm(steps, axis=2) * np.abs(scales)
    return error


@cache
def nearest_codes(levels: tuple[int, ...]) -> Callable[[Floats], NDArray[np.uint8]]:
    """Give the function that finds each value's nearest level. It overwrites the values."""
    lowest, width = levels[0], levels[-1] - levels[0]
    # The levels are whole numbers, so the nearest one changes only at multiples of a half.
    halves = lowest + np.arange(2 * width + 1) / 2 + 1 / 4
    table: NDArray[np.uint8] = np.abs(halves[:, None] - levels).argmin(axis=1).astype(np.uint8)

    def uniform(values: Floats) -> NDArray[np.uint8]:
        values += 0.5 - lowest
        return values.clip(0, width, out=values).astype(np.uint8)

    def by_table(values: Floats) -> NDArray[np.uint8]:
        values *= 2
        values -= 2 * lowest
        return table.take(values.clip(0, 2 * width, out=values).astype(np.uint8), mode="wrap")

    return uniform if width + 1 == len(levels) else by_table
