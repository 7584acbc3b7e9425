"""The rounding that a true export may do. The reference imitates it, to learn what it costs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.weights.lazy import FLOAT32

Floats = NDArray[np.float32]

GROUP = 32
"""How many neighbours along a row share a scale."""


def in_groups(rows: Floats, group: int = GROUP) -> Floats:
    """[rows, width] -> [rows, groups, group], with zeros after a row's end."""
    spare = -rows.shape[1] % group
    return (np.pad(rows, [(0, 0), (0, spare)]) if spare else rows).reshape(len(rows), -1, group)


@dataclass(frozen=True)
class Rounding:
    """By default, none."""

    product_bits: int | None = None
    """What a matrix product keeps of each group of its input."""
    cache_type: type[np.floating[Any]] = np.float32
    activation_type: np.dtype[Any] = FLOAT32

    def activation(self, x: Floats) -> Floats:
        """What a node hands on, or reads of a small weight."""
        return x.astype(self.activation_type, copy=False).astype(np.float32, copy=False)

    def product_input(self, x: Floats, group: int = GROUP) -> Floats:
        if self.product_bits is None:
            return x
        groups = in_groups(x, group)
        steps = np.abs(groups).max(axis=2, keepdims=True) / (2 ** (self.product_bits - 1) - 1)
        rounded: Floats = np.rint(groups / np.where(steps > 0, steps, 1)) * steps
        return rounded.reshape(len(x), -1)[:, : x.shape[1]]

    def cached(self, x: Floats) -> Floats:
        return x.astype(self.cache_type, copy=False).astype(np.float32, copy=False)

    def angles(self, count: int, speeds: NDArray[np.float64]) -> NDArray[Any]:
        """[positions, pairs]. An export's are float32, from speeds that are a few bits off."""
        if self.product_bits is None:
            return np.outer(np.arange(count), speeds)
        return np.outer(np.arange(count, dtype=np.float32), np.float32(speeds * (1 + 2**-22)))
