"""Query and key rows that are stored with each rotary pair side by side."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.weights.lazy import Weight


def split_rotary_pairs(weight: Weight, head_width: int) -> Weight:
    """Reorder each head's rows from (x0, y0, x1, y1, ...) to (x0, x1, ..., y0, y1, ...)."""

    def rows(start: int, stop: int) -> NDArray[Any]:
        head, channel = np.divmod(np.arange(start, stop), head_width)
        half, pair = np.divmod(channel, head_width // 2)
        stored: NDArray[np.intp] = head * head_width + 2 * pair + half
        first, last = int(stored.min()), int(stored.max())
        return weight.rows(first, last + 1).take(stored - first, axis=0)

    return Weight(weight.shape, weight.dtype, rows)
