"""Turn codes that no layout holds into plain values."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.readers.quantized.coded import Coded, Groups
from lowering.readers.quantized.keeping import holds
from lowering.weights.lazy import BFLOAT16, FLOAT16, FLOAT32


def narrowest_type(coded: Coded, groups: Groups) -> np.dtype[Any]:
    """Find a 16-bit type that is exact whatever the codes are, so that none has to be read."""
    scales = np.unique(groups.scales).astype(np.float64)
    levels: NDArray[Any]
    if coded.float_type:
        levels = _values(coded.float_type)[np.isfinite(_values(coded.float_type))]
    else:
        levels = np.arange(-int(groups.zeros.max()), (1 << coded.bits) - int(groups.zeros.min()))
    for dtype in (BFLOAT16, FLOAT16):
        if all(holds(dtype, scales * level) for level in levels):
            return dtype
    return FLOAT32


@np.errstate(all="ignore")  # validation refuses what is not finite
def dequantized(
    coded: Coded, codes: NDArray[np.uint8], groups: Groups, start: int
) -> NDArray[np.float32]:
    """Give the values of the rows from `start` on."""
    scales, zeros = groups.terms(start, start + len(codes))
    if coded.float_type:
        scales *= _values(coded.float_type).take(codes)
    else:
        scales *= codes.astype(np.int16) - zeros
    return scales


@cache
def _values(float_type: np.dtype[Any]) -> NDArray[np.float32]:
    """Each byte's value. Looking it up is faster than converting it."""
    return np.arange(256, dtype=np.uint8).view(float_type).astype(np.float32)
