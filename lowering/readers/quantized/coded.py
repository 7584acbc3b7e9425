"""A matrix in the terms that all the schemes share: a weight is scale * (code - zero)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

CodeRows = Callable[[int, int], NDArray[np.uint8]]
"""(start, stop) -> the codes of those rows of [out, in], one in each byte."""


@dataclass(frozen=True)
class Groups:
    """The scales and zero points of a matrix. Each pair serves some columns of `height` rows."""

    scales: NDArray[np.float32]
    """[bands of rows, groups]"""
    zeros: NDArray[np.uint8]
    """Likewise."""
    of_column: NDArray[Any]
    """Each column's group."""
    height: int = 1

    def terms(
        self, start: int, stop: int, every: int = 1
    ) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
        """Give the scales and zero points of some rows, for one column in `every`."""
        bands, groups = np.arange(start, stop) // self.height, self.of_column[::every]
        return self.scales[bands].take(groups, axis=1), self.zeros[bands].take(groups, axis=1)


@dataclass(frozen=True)
class Coded:
    shape: tuple[int, int]
    bits: int
    read_groups: Callable[[], Groups]
    open_codes: Callable[[], CodeRows]
    """What it returns holds the packed tensor, if that is stored transposed."""
    float_type: np.dtype[Any] | None = None
    """The 8-bit float that the codes are the bytes of, with zero points of 0. None for integers."""


def in_order(width: int, group_size: int) -> NDArray[Any]:
    """Give each column's group, where neighbours share one. The last group may be short."""
    return np.arange(width) // min(group_size, width)


def group_count(length: int, group_size: int) -> int:
    return -(-length // group_size)
