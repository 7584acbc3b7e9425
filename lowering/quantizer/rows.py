"""Quantize a matrix's rows in groups of 32: fit each group's scale, store it, and round to that."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.quantizer.groups import Floats, fit_scales, inverse
from lowering.weights.layouts import Layout, Quantized
from lowering.weights.lazy import FLOAT16, FLOAT32, Quantization, Weight, all_finite

_STEP_ELEMENTS = 1 << 17  # the search's arrays stay in cache, and Python's overhead is small


def quantize(weight: Weight, layout: Layout, importance: Callable[[], Floats], name: str) -> Weight:
    """`importance` gives each column's weight in the squared error. It is asked only with rows."""
    assert not layout.offsets
    assert not layout.multiplied

    def rows(start: int, stop: int) -> Quantized:
        with np.errstate(over="ignore", invalid="ignore"):
            result = _quantize_rows(weight.rows(start, stop), layout, importance())
        if not all_finite(result.scales):
            raise LoweringError(
                f"weight {name} has values too large for the float16 scales of "
                f"{layout.bits}-bit codes; use the precision 'keep'"
            )
        return result

    return Weight.quantized(weight.shape, Quantization(layout, rows))


def _quantize_rows(rows: NDArray[Any], layout: Layout, importance: Floats) -> Quantized:
    count, width = rows.shape
    step_count = math.ceil(rows.size / _STEP_ELEMENTS)
    # numpy sums a lone group in another order, which would make the codes depend on the slicing.
    step = max(2, math.ceil(count / step_count))
    by_group = importance.reshape(-1, layout.group)
    shares = np.tile((by_group / by_group.sum(axis=1, keepdims=True)).T, step)

    codes = np.empty((count, width), np.uint8)
    scales = np.empty((count, width // layout.group, 1), FLOAT16)
    values = np.zeros(shares.shape, FLOAT32)
    for start in range(0, count, step):
        groups = rows[start : start + step].reshape(-1, layout.group)
        values[:, : len(groups)] = groups.T
        results = _quantize_groups(values, shares, layout.bits)
        for whole, result in zip((codes, scales), results, strict=True):
            part = whole[start : start + step]
            part[:] = result.reshape(step, *whole.shape[1:])[: len(part)]
    return Quantized(layout, codes, scales)


def _quantize_groups(values: Floats, shares: Floats, bits: int) -> tuple[NDArray[Any], ...]:
    """Give the codes, [groups, place], and each group's scale."""
    scales = _to_float16(fit_scales(values, shares, bits))
    codes = values * inverse(scales.astype(FLOAT32))
    codes += 1 << bits - 1
    np.rint(codes, out=codes).clip(0, (1 << bits) - 1, out=codes)
    return codes.astype(np.uint8).T, scales


def _to_float16(scales: Floats) -> NDArray[np.float16]:
    """Round scales. A small subnormal rounds away from zero, or its group's peak would be cut."""
    info = np.finfo(FLOAT16)
    unit, sizes = float(info.smallest_subnormal), np.abs(scales)
    covering = np.copysign(np.ceil(sizes / unit) * unit, scales)
    return np.where(sizes < 32 * unit, covering, scales).astype(FLOAT16)
