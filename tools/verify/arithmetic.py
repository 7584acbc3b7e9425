"""Each block's arithmetic, judged alone: on the export's own input and its decoded weights.

The reference runs twice, exactly and with the export's rounding. The gap between the two is the
noise of this block on this input, outliers and all, and the export may be off by a few times that.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lowering.tools.verify.report import Check, Place
from lowering.tools.verify.rounding import Floats

FEWEST_FOR_MEDIAN = 8

# Noise has long tails, so the worst token gets more room than the median one.
_MEDIAN_ROOM, _WORST_ROOM = 3, 6
_FLOAT32_ROUNDING = 2**-21  # of the residual stream, which may dwarf what a block adds to it


def lengths(x: Floats) -> NDArray[np.float64]:
    squares: NDArray[np.float64] = np.einsum("tc,tc->t", x, x, dtype=np.float64)
    return np.sqrt(squares)


@dataclass(frozen=True)
class Errors:
    """For each token, as shares of the change that the stage makes."""

    measured: NDArray[np.float64]
    noise: NDArray[np.float64]


def measure(actual: Floats, exact: Floats, rounded: Floats, before: Floats | float = 0) -> Errors:
    change = np.maximum(lengths(exact - before), np.finfo(np.float32).tiny)
    stream = lengths(np.maximum(np.abs(exact), np.abs(before)))
    noise = lengths(rounded - exact) + _FLOAT32_ROUNDING * stream
    return Errors(lengths(actual - exact) / change, noise / change)


def judge(subject: str, place: Place | None, errors: Errors, parts: Mapping[str, slice]) -> Check:
    """The test that comes nearest to failing. Each part of the run has a median of its own."""

    def check(error: float, allowed: float, tokens: str) -> Check:
        detail = f"the relative error of {tokens}"
        return Check(subject=subject, place=place, error=error, allowed=allowed, detail=detail)

    worst, typical = errors.measured.argmax(), np.median(errors.noise)
    checks = [check(errors.measured[worst], _WORST_ROOM * errors.noise.max(), f"token {worst}")]
    for name, part in parts.items():
        if len(measured := errors.measured[part]) >= FEWEST_FOR_MEDIAN:
            noise = max(np.median(errors.noise[part]), typical)
            checks.append(check(np.median(measured), _MEDIAN_ROOM * noise, f"the median {name}"))
    return max(checks, key=lambda check: check.share)
