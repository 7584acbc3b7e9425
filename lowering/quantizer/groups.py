"""Search for the evenly spaced values that fit each group of weights with the least weighted error.

Each candidate spacing gives codes by rounding. Least squares then gives the best scale for those
codes, and how much of the group's weighted energy it explains. The candidate with the most wins.

Arrays are [place in the group, groups]. With the groups along the fast axis, a sum over each group
is a few additions of whole vectors, and comes out the same whichever groups lie beside it.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# The candidates: how many steps to add to those that just cover a group's range.
_STRETCHES = (0.0, -1.0, 0.7)

# Fitted to one important weight alone, a scale may shrink by half and cut off the group's peak,
# whose channel may be quiet only on the tokens that were tried. So it may shrink by this many
# steps, or by this share of the peak if that is more.
_MOST_CLIPPED_STEPS, _MOST_CLIPPED_SHARE = 2, 1 / 16

_NEGLIGIBLE = 1e-30  # far below any float16, and safe to divide by


def fit_scales(values: Floats, importance: Floats, bits: int) -> Floats:
    """For signed codes. A scale's sign gives the one spare code to the group's longer side."""
    half = 1 << bits - 1
    low, high = values.min(axis=0), values.max(axis=0)
    unit = inverse(np.where(high > -low, -high, -low))
    weighted, codes = values * importance, np.empty_like(values)
    agreements, energies = np.empty((2, len(_STRETCHES), len(unit)), np.float32)
    for index, stretch in enumerate(_STRETCHES):
        np.multiply(values, unit * (half + stretch), out=codes)
        np.rint(codes, out=codes).clip(-half, half - 1, out=codes)
        agreements[index] = _dot(codes, weighted)
        energies[index] = _dot(np.square(codes, out=codes), importance)
    least = np.maximum(high, -low) * (_unclipped_share(half) / half)
    return _best(*_refit(agreements, energies, least))


def inverse(values: Floats) -> Floats:
    """1 / values, and 0 for the scale of an empty group."""
    return np.reciprocal(np.where(np.abs(values) < _NEGLIGIBLE, np.float32(np.inf), values))


def _unclipped_share(steps_to_peak: int) -> float:
    return 1 - max(_MOST_CLIPPED_STEPS / steps_to_peak, _MOST_CLIPPED_SHARE)


def _refit(agreements: Floats, energies: Floats, least: Floats) -> tuple[Floats, Floats]:
    """Each candidate's best scale of at least that size, and the energy that it explains."""
    scales = agreements * inverse(energies)
    scales = np.copysign(np.maximum(np.abs(scales), least), scales)
    return scales, scales * (2 * agreements - scales * energies)


def _dot(a: Floats, b: Floats) -> Floats:
    sums: Floats = np.einsum("pg,pg->g", a, b)
    return sums


def _best(candidates: Floats, gains: Floats) -> Floats:
    return np.take_along_axis(candidates, gains.argmax(axis=0, keepdims=True), axis=0).ravel()
