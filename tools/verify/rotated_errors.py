"""A rotated matrix's errors, measured where it was rounded: balanced, and then mixed.

A step is the peak of the source's span over half the codes. Mixing spreads one wrong weight or
balance thinly over a span, so the errors are also judged after they are unmixed.
"""

from collections.abc import Iterator

import numpy as np

from lowering.tools.verify.bounds import CORRECTION_STEPS, Bounded, mean_error_test
from lowering.tools.verify.mixing import mixed
from lowering.tools.verify.rounding import Floats

# The widest gap between levels is 2.1 steps, and their shorter side ends 1.6 steps before the peak.
_ROUNDING_STEPS, _CLIPPING_STEPS = 1.125, 2
# Unmixed errors are near normal, at a third of a step. A sparse span has its own in a few columns.
_UNMIXED_STEPS = 4
_DEVIATIONS, _LEAST_DEVIATION = 7, 0.4
_FEWEST_ROWS = 16  # to tell a column's deviation
_LEAST_STEP = 2.0**-90  # a span that is smaller than this may be lost


def rotated_tests(
    balanced: Floats, held: Floats, bits: int, span: int, calibrated: bool
) -> Iterator[Bounded]:
    """`balanced` is the source's rows over the balance, and `held` is their scaled levels."""
    half, correction = 2 ** (bits - 1), CORRECTION_STEPS * calibrated
    true = mixed(balanced, span).reshape(len(held), -1, span)
    held = held.reshape(true.shape)
    steps = np.abs(true).max(axis=2) / half + _LEAST_STEP
    signed = held - true
    errors = np.abs(signed)
    reachable = true.clip(held.min(axis=2, keepdims=True), held.max(axis=2, keepdims=True))
    rounding = np.abs(held - reachable).max(axis=2)
    yield Bounded("the rounding error", rounding, (_ROUNDING_STEPS + correction) * steps, span)
    yield Bounded("the clipping", errors.max(axis=2), (_CLIPPING_STEPS + correction) * steps, span)
    yield mean_error_test(errors.mean(axis=2) / steps)

    # From here a step also covers the span's largest weight before mixing.
    steps = np.maximum(steps, np.abs(balanced).reshape(true.shape).max(axis=2) / half)
    if calibrated:
        steps[:] = steps.max(axis=1, keepdims=True)  # corrections cross from span to span
    units = steps.repeat(span, axis=1)
    unmixed = mixed(signed.reshape(units.shape), span) / units
    # Calibration moves errors into the columns that the input seldom uses, in every row alike.
    moved = _DEVIATIONS * np.sqrt(np.square(unmixed).mean(axis=0)) * calibrated
    allowed = np.broadcast_to(_UNMIXED_STEPS + moved, unmixed.shape)
    yield Bounded("the unmixed error, in steps,", np.abs(unmixed), allowed)
    if len(held) >= _FEWEST_ROWS:
        yield _balance_test(balanced / units, unmixed, _CLIPPING_STEPS / half)


def _balance_test(columns: Floats, errors: Floats, clipped_share: float) -> Bounded:
    """A wrong balance gives an error in proportion to its column, which rounding does not."""
    sizes = np.linalg.norm(columns.astype(np.float64), axis=0)
    along = np.abs(np.einsum("rc,rc->c", columns, errors, dtype=np.float64))
    along /= np.where(sizes == 0, 1, sizes)
    squares = np.einsum("rc,rc->c", errors, errors, dtype=np.float64)
    across = (squares - along**2) / (len(errors) - 1)
    # Rows that repeat have errors that repeat, and those lie along every column.
    repeated = np.median(along**2 / np.where(squares == 0, 1, squares))
    deviations = np.sqrt(np.maximum(across, _LEAST_DEVIATION**2)) + repeated * along
    allowed = clipped_share * sizes + _DEVIATIONS * deviations
    what = "the error along a column, in steps, of the rows that start"
    return Bounded(what, along[None], allowed[None])
