"""Quantize a matrix's rows to a layout: fit each group, store its terms, and round to those."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.quantizer.groups import Floats, fit_scales, fit_scales_and_anchors, inverse
from lowering.weights.layouts import Layout, Quantized
from lowering.weights.lazy import FLOAT16, FLOAT32, Quantization, Weight, all_finite

_STEP_ELEMENTS = 1 << 17  # the search's arrays stay in cache, and Python's overhead is small
_LARGEST_MULTIPLIER = 127

_Rounding = Callable[[Floats], Floats]


def quantize(weight: Weight, layout: Layout, importance: Callable[[], Floats], name: str) -> Weight:
    """`importance` gives each column's weight in the squared error. It is asked only with rows."""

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
    scales = np.empty((count, width // layout.span, layout.terms), FLOAT16)
    multipliers = np.empty((count, width // layout.group, layout.terms), np.int8)
    values = np.zeros(shares.shape, FLOAT32)
    for start in range(0, count, step):
        groups = rows[start : start + step].reshape(-1, layout.group)
        values[:, : len(groups)] = groups.T
        results = _quantize_groups(values, shares, layout)
        for whole, result in zip((codes, scales, multipliers), results, strict=True):
            part = whole[start : start + step]
            part[:] = result.reshape(step, *whole.shape[1:])[: len(part)]
    return Quantized(layout, codes, scales, multipliers if layout.multiplied else None)


def _quantize_groups(values: Floats, shares: Floats, layout: Layout) -> tuple[NDArray[Any], ...]:
    """-> codes [groups, place], scales [spans, terms], multipliers [groups, terms]"""
    if layout.offsets:
        fitted, mean, mean_code = fit_scales_and_anchors(values, shares, layout.bits)
        scale = _Term(fitted, layout, _covering)
        # Fitted to the scale as it is stored, the offset makes up for that scale's rounding.
        offset = _Term(mean - scale.values * mean_code, layout, np.rint)
        terms = [scale, offset]
        codes = values - offset.values
        codes *= inverse(scale.values)
    else:
        scale = _Term(fit_scales(values, shares, layout.bits), layout, _covering)
        terms = [scale]
        codes = values * inverse(scale.values)
        codes += 1 << layout.bits - 1
    np.rint(codes, out=codes).clip(0, (1 << layout.bits) - 1, out=codes)
    return (
        codes.astype(np.uint8).T,
        np.stack([term.scales for term in terms], axis=1),
        np.stack([term.multipliers for term in terms], axis=1),
    )


class _Term:
    """The groups' scales or offsets as a layout stores them, and the `values` that result."""

    def __init__(self, wanted: Floats, layout: Layout, rounding: _Rounding) -> None:
        if layout.multiplied:
            by_span = np.ascontiguousarray(wanted.reshape(-1, layout.span // layout.group).T)
            self.scales = _to_float16(np.abs(by_span).max(axis=0) / _LARGEST_MULTIPLIER, np.ceil)
            units = self.scales.astype(FLOAT32).repeat(len(by_span))
            self.multipliers = rounding(wanted * inverse(units))
            self.values = units * self.multipliers
        else:
            self.scales = _to_float16(wanted, rounding)
            self.multipliers = np.ones_like(wanted)
            self.values = self.scales.astype(FLOAT32)


def _to_float16(values: Floats, rounding: _Rounding) -> NDArray[np.float16]:
    """Subnormals are whole numbers of the smallest one, and `rounding` picks that number."""
    info = np.finfo(FLOAT16)
    unit, subnormal = float(info.smallest_subnormal), np.abs(values) < float(info.smallest_normal)
    return np.where(subnormal, rounding(values / unit) * unit, values).astype(FLOAT16)


def _covering(counts: Floats) -> Floats:
    """Round scales. A small count rounds away from zero, or its group's peaks would be cut off."""
    sizes = np.abs(counts)
    return np.copysign(np.where(sizes < 32, np.ceil(sizes), np.rint(sizes)), counts)
