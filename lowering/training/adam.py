"""Adam, in place on flat arrays, with the gradient's norm clipped to 1."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.training.job import Job

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8
_PIECE = 1 << 17  # stays in cache through the update, so memory is read once and written once
_Result = TypeVar("_Result")


class Adam:
    """The Adam optimizer, which updates the weights in place.

    An update in place cannot be taken back, so one that is interrupted is finished later.
    """

    def __init__(
        self, weights: NDArray[np.float32], gradient: NDArray[np.float32], threads: int
    ) -> None:
        self._weights, self._gradient, self._threads = weights, gradient, threads
        # The usual moments, less their factors of 1 - beta, which `update` applies as scalars.
        self._sums, self._squares = np.zeros((2, weights.size), np.float32)
        self._latest: tuple[int, Job[None]] = 0, Job([], threads)
        """The number of updates, and the last one. They are set together, as one fact."""

    def update(self, learning_rate: float) -> None:
        """Follow the gradient that the array holds now, and leave scratch values in it."""
        norm = math.sqrt(math.fsum(Job(self._tasks(self._squared_length), self._threads).finish()))
        if not math.isfinite(norm):
            raise LoweringError(f"the gradient's norm is {norm}, so the weights are unchanged")
        clip, steps = 1 / max(norm, 1), self._latest[0] + 1
        to_mean = (1 - _BETA_1) / (1 - _BETA_1**steps)
        to_deviation = math.sqrt((1 - _BETA_2) / (1 - _BETA_2**steps))
        arrays = self._weights, self._gradient, self._sums, self._squares

        def move(piece: slice) -> None:
            weights, x, sums, squares = (array[piece] for array in arrays)
            x *= clip
            sums *= _BETA_1
            sums += x
            squares *= _BETA_2
            squares += np.square(x, out=x)
            np.sqrt(squares, out=x)
            x += _EPSILON / to_deviation
            np.divide(sums, x, out=x)
            x *= learning_rate * to_mean / to_deviation
            weights -= x

        self._latest = steps, Job(self._tasks(move), self._threads)
        self.finish()

    def finish(self) -> None:
        """Complete the last update. Call this before the weights or the gradient are used."""
        self._latest[1].finish()

    def _squared_length(self, piece: slice) -> float:
        return float(np.vdot(self._gradient[piece], self._gradient[piece]))

    def _tasks(self, work: Callable[[slice], _Result]) -> list[Callable[[], _Result]]:
        starts = range(0, self._weights.size, _PIECE)
        return [partial(work, slice(start, start + _PIECE)) for start in starts]
