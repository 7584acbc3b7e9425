"""The Hadamard transform of rotated matrices, worked out apart from the exporter's."""

import math
from functools import cache

import numpy as np

from lowering.tools.verify.rounding import Floats


def mixed(rows: Floats, span: int) -> Floats:
    """Transform each run of the largest power of two that divides the span. It undoes itself."""
    size = math.gcd(span, 1 << span.bit_length())
    runs: Floats = rows.reshape(-1, size) @ _sylvester(size)
    return runs.reshape(rows.shape)


@cache
def _sylvester(size: int) -> Floats:
    signs = np.ones((1, 1))
    while len(signs) < size:
        signs = np.block([[signs, signs], [signs, -signs]])
    return (signs / math.sqrt(size)).astype(np.float32)
