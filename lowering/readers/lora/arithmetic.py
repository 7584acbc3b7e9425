"""Add an adapter's update to a weight as its rows are read, rounding where PEFT's merge rounds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.weights.lazy import FLOAT32, Weight

Floats = NDArray[np.float32]

_FACTORS_HELD = 16  # two for each of the writer's threads


@dataclass(frozen=True)
class Update:
    """A module's update is `scale * up @ down`, transposed if the module is an embedding."""

    down: Weight
    up: Weight
    scale: float
    magnitude: Weight | None
    """DoRA's: the length that each output's weights are given afterwards."""


def factor_reader() -> Callable[[Weight], NDArray[Any]]:
    """Make a reader of whole factors that keeps the last few, as each piece needs them again."""
    return lru_cache(_FACTORS_HELD)(Weight.whole)


def merged_projection(
    base: Weight, update: Update, whole: Callable[[Weight], NDArray[Any]]
) -> Weight:
    @np.errstate(all="ignore")  # validation refuses what is not finite
    def rows(start: int, stop: int) -> NDArray[Any]:
        values = _product(whole(update.up)[start:stop], whole(update.down), update.scale)
        values += base.widened().rows(start, stop)
        if update.magnitude:
            lengths = np.sqrt(np.square(values, dtype=np.float64).sum(axis=1)).astype(FLOAT32)
            values *= (update.magnitude.widened().rows(start, stop) / lengths)[:, None]
        return values.astype(base.dtype, copy=False)

    return Weight(base.shape, base.dtype, rows)


def merged_embedding(
    base: Weight, update: Update, whole: Callable[[Weight], NDArray[Any]]
) -> Weight:
    def summed(start: int, stop: int) -> Floats:
        change = _product(whole(update.down)[:, start:stop].T, whole(update.up).T, update.scale)
        if not update.magnitude:  # only here does PEFT round the update before it adds it
            change = change.astype(base.dtype).astype(FLOAT32)
        change += base.widened().rows(start, stop)
        return change

    @cache
    def lengths() -> Floats:
        """An embedding's outputs are its columns, so their lengths take a pass of their own."""
        pieces = Weight(base.shape, FLOAT32, summed).pieces()
        squares = sum(np.square(piece, dtype=np.float64).sum(axis=0) for piece in pieces)
        return np.asarray(np.sqrt(squares), np.float32)

    @np.errstate(all="ignore")
    def rows(start: int, stop: int) -> NDArray[Any]:
        values = summed(start, stop)
        if update.magnitude:
            values *= update.magnitude.widened().whole() / lengths()
        return values.astype(base.dtype, copy=False)

    return Weight(base.shape, base.dtype, rows)


def merged_bias(base: Weight, update: Weight, scale: float) -> Weight:
    @np.errstate(all="ignore")
    def rows(start: int, stop: int) -> NDArray[Any]:
        change = update.widened().rows(start, stop) * scale
        return np.asarray(base.widened().rows(start, stop) + change, base.dtype)

    return Weight(base.shape, base.dtype, rows)


def rounded(replacement: Weight, dtype: np.dtype[Any]) -> Weight:
    """A tensor that the adapter brings whole takes the type of the one that it replaces."""
    return replacement.mapped(np.errstate(all="ignore")(lambda rows: rows.astype(dtype)), dtype)


def _product(left: NDArray[Any], right: NDArray[Any], scale: float) -> Floats:
    # Summed in float32, a row would depend on which other rows are read with it.
    product: Floats = (left.astype(np.float64) @ right.astype(np.float64)).astype(np.float32)
    product *= scale
    return product
