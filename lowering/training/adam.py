"""Adam, in place on flat arrays, with the gradient's norm clipped to 1."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lowering.passes.errors import LoweringError

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8
_PIECE = 1 << 17  # stays in cache through the update, so memory is read once and written once
_Result = TypeVar("_Result")


class Adam:
    def __init__(
        self, weights: NDArray[np.float32], gradient: NDArray[np.float32], threads: int
    ) -> None:
        self._weights, self._gradient, self._threads = weights, gradient, threads
        # The usual moments, less their factors of 1 - beta, which `update` applies as scalars.
        self._sums, self._squares = np.zeros((2, weights.size), np.float32)
        self._steps = 0

    def update(self, learning_rate: float) -> None:
        """Follow the gradient that the array holds now, and leave scratch values in it."""
        norm = math.sqrt(math.fsum(self._each_piece(self._squared_length)))
        if not math.isfinite(norm):
            raise LoweringError(f"the gradient's norm is {norm}, so the weights are unchanged")
        clip = 1 / max(norm, 1)
        self._steps += 1
        to_mean = (1 - _BETA_1) / (1 - _BETA_1**self._steps)
        to_deviation = math.sqrt((1 - _BETA_2) / (1 - _BETA_2**self._steps))

        def move(piece: slice) -> None:
            x, sums, squares = self._gradient[piece], self._sums[piece], self._squares[piece]
            x *= clip
            sums *= _BETA_1
            sums += x
            squares *= _BETA_2
            squares += np.square(x, out=x)
            np.sqrt(squares, out=x)
            x += _EPSILON / to_deviation
            np.divide(sums, x, out=x)
            x *= learning_rate * to_mean / to_deviation
            self._weights[piece] -= x

        self._each_piece(move)

    def _squared_length(self, piece: slice) -> float:
        return float(np.vdot(self._gradient[piece], self._gradient[piece]))

    def _each_piece(self, work: Callable[[slice], _Result]) -> list[_Result]:
        pieces = [slice(start, start + _PIECE) for start in range(0, self._weights.size, _PIECE)]
        # One task a thread: an interrupt finds none to cancel, so no update is left half done.
        shares = [pieces[first :: self._threads] for first in range(self._threads)]
        with ThreadPoolExecutor(self._threads) as pool:
            done = pool.map(lambda share: list(map(work, share)), shares)
            return [result for results in done for result in results]
