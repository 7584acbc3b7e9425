"""How large each column of a matrix is, judged on a few of its rows."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.graph.editing import weight_of

Sizes = NDArray[np.float64]

_SAMPLED_ROWS = 16
_KEY = "column sizes"


def column_sizes(matrix: ir.Value | None) -> Sizes:
    """Each column's mean magnitude. The rows are read once, and the result kept with the value."""
    assert matrix is not None
    if _KEY not in matrix.meta:
        weight = weight_of(matrix).widened()
        start = weight.shape[0] // 2  # an embedding's first rows are often untrained
        sample = weight.rows(start, min(start + _SAMPLED_ROWS, weight.shape[0]))
        matrix.meta[_KEY] = np.abs(sample).mean(axis=0, dtype=np.float64)
    sizes: Sizes = matrix.meta[_KEY]
    return sizes


def relative(sizes: Sizes) -> Sizes:
    """In multiples of the median of those that are not zero."""
    ordered = np.sort(sizes[sizes > 0])  # for so few, this is several times faster than np.median
    return sizes / ordered[len(ordered) // 2] if len(ordered) else np.ones_like(sizes)
