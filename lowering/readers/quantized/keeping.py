"""Put a checkpoint's codes in a layout of ours that gives every weight its exact value."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lowering.readers.quantized.coded import Coded, Groups
from lowering.weights.layouts import Layout, Quantized
from lowering.weights.lazy import FLOAT16

_SPANS: tuple[Literal[256, 128, 64, 32], ...] = 256, 128, 64, 32
_LARGEST_ZERO = 128  # that a signed byte can negate


def exact_layout(coded: Coded, groups: Groups) -> Layout | None:
    """Find the layout of the fewest bits, if there is any. One with no offsets is faster."""
    if coded.float_type or not holds(FLOAT16, groups.scales):
        return None
    spans = [span for span in _SPANS if _is_one_group_each(groups.of_column, span)]
    if not spans:
        return None
    # The most that a code may lie below its zero point, or at and above it.
    reach = max(int(groups.zeros.max()), (1 << coded.bits) - int(groups.zeros.min()))
    for bits in (4, 5, 6, 8):
        if reach <= 1 << bits - 1:
            return Layout(bits)
        # A float16 offset would round scale * zero. A multiplier does not, but needs a long span.
        if coded.bits <= bits and spans[0] > 32:
            return Layout(bits, spans[0], offsets=True)
    return None


def in_layout(layout: Layout, codes: NDArray[np.uint8], groups: Groups, start: int) -> Quantized:
    """Lay out the codes of the rows from `start` on."""
    scales, zeros = groups.terms(start, start + len(codes), layout.span)
    spans = codes.reshape(*scales.shape, layout.span)
    if layout.offsets:
        # Past a byte's range, mirror the codes: code - zero = -((255 - code) - (255 - zero)).
        mirrored = zeros > _LARGEST_ZERO
        spans = spans ^ (mirrored * np.uint8(255))[..., None]
        factors = [np.where(mirrored, -1, 1), np.where(mirrored, 255, 0) - zeros]
    else:
        spans = spans + (np.uint8(1 << layout.bits - 1) - zeros)[..., None]
        factors = [np.ones(zeros.shape, np.int8)]
    multipliers = np.stack(factors, axis=2).astype(np.int8).repeat(layout.span // layout.group, 1)
    return Quantized(
        layout,
        spans.reshape(codes.shape),
        scales.astype(np.float16)[..., None].repeat(layout.terms, axis=2),
        multipliers if layout.multiplied else None,
    )


@np.errstate(all="ignore")
def holds(dtype: np.dtype[Any], values: NDArray[Any]) -> bool:
    """Whether a type holds all the values exactly."""
    return bool((values.astype(dtype).astype(values.dtype) == values).all())


def _is_one_group_each(of_column: NDArray[Any], span: int) -> bool:
    return np.array_equal(of_column, of_column[::span].repeat(span))
