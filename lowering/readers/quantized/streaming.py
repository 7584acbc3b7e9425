"""Coded matrices as lazy weights, of which only those being read are held in memory."""

from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.readers.quantized.coded import Coded, CodeRows, Groups
from lowering.readers.quantized.dequantizing import dequantized, narrowest_type
from lowering.readers.quantized.keeping import exact_layout, in_layout
from lowering.weights.layouts import Quantized
from lowering.weights.lazy import Quantization, Weight

_MOST_HELD = 12  # more than the writer has threads


class OpenMatrices:
    """Holds a matrix's groups and packed codes until its last row is read.

    Each row of a transposed tensor is spread over all its bytes, so reading those again for each
    piece would take quadratic time. Any number of threads may read at once, in any order.
    """

    def __init__(self) -> None:
        self._held: dict[Coded, tuple[CodeRows, Groups]] = {}
        self._lock = Lock()

    def rows(self, coded: Coded, start: int, stop: int) -> tuple[NDArray[np.uint8], Groups]:
        with self._lock:
            held = self._held.get(coded)
        codes, groups = held or (coded.open_codes(), coded.read_groups())
        with self._lock:
            self._held.pop(coded, None)  # the longest unread comes first
            if stop < coded.shape[0]:
                self._held[coded] = codes, groups
            if len(self._held) > _MOST_HELD:
                del self._held[next(iter(self._held))]
        return codes(start, stop), groups


def lazy_weight(coded: Coded, matrices: OpenMatrices) -> Weight:
    """Make a lazy Weight. The scales are read at once, since they decide how it is stored."""
    groups = coded.read_groups()
    if layout := exact_layout(coded, groups):

        def kept(start: int, stop: int) -> Quantized:
            return in_layout(layout, *matrices.rows(coded, start, stop), start)

        return Weight.quantized(coded.shape, Quantization(layout, kept))
    dtype = narrowest_type(coded, groups)

    def values(start: int, stop: int) -> NDArray[Any]:
        exact = dequantized(coded, *matrices.rows(coded, start, stop), start)
        return exact.astype(dtype, copy=False)

    return Weight(coded.shape, dtype, values)
