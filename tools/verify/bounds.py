"""One measure of some rows of a stored weight, with its bounds."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CORRECTION_STEPS = 1
"""The most that calibration adds to a weight before it is rounded."""


class Bounded(NamedTuple):
    what: str
    errors: NDArray[Any]
    """[rows, places along a row]"""
    allowed: NDArray[Any]
    columns: int = 1
    """How many columns each place stands for."""

    def worst(self, first_row: int) -> tuple[float, float, str]:
        """Give the error that comes nearest to its bound, the bound, and what and where it is."""
        shares = self.errors / np.maximum(self.allowed, np.finfo(np.float32).tiny)
        at = row, place = np.unravel_index(shares.argmax(), shares.shape)
        where = f"row {first_row + row}"
        if self.columns > 1:
            where += f", columns {place * self.columns} to {(place + 1) * self.columns - 1}"
        elif shares.shape[1] > 1:
            where += f", column {place}"
        return float(self.errors[at]), float(self.allowed[at]), f"{self.what} at {where}"


def mean_error_test(steps: NDArray[Any]) -> Bounded:
    what = "the mean error, in steps, of the rows that start"
    return Bounded(what, steps.mean(keepdims=True), np.ones((1, 1)))
