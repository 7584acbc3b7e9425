"""Round a matrix one column at a time, and let the later columns make up for the earlier ones.

This is GPTQ's error feedback, in its LDL form. With the input's second moments as U D U', where U
is upper triangular with a diagonal of ones, a row of errors e costs the sum of D (e U)². Each
column is rounded so that its own term of that sum is least.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowering.quantizer.groups import Floats, inverse
from lowering.quantizer.levels import nearest_codes

_DAMPING = 0.25  # of the median channel: what the text did not show may still matter


class Feedback(NamedTuple):
    order: NDArray[np.intp]
    """The columns in the order in which they are rounded: the loudest input first."""
    shares: Floats
    """[column, later column], in that order: how much of one's error is added to the other."""

    @staticmethod
    def of(moments: Floats) -> "Feedback":
        """Work it out from the sum of x' x over the tokens."""
        energies = moments.diagonal()
        backwards = np.argsort(energies, kind="stable")
        damped = moments[np.ix_(backwards, backwards)]
        # The second term outweighs what rounding can take from a direction that no token took.
        damping = _DAMPING * np.median(energies) + 1e-4 * energies[backwards] + 1e-30
        damped[np.diag_indices_from(damped)] += damping
        lower = np.linalg.cholesky(damped)
        return Feedback(backwards[::-1], lower[::-1, ::-1] / lower.diagonal()[::-1])

    def codes(
        self, rows: Floats, scales: Floats, limits: Floats, levels: tuple[int, ...]
    ) -> NDArray[np.uint8]:
        """Round rows to `scales * levels`, after changing no weight by more than its limit.

        `scales` and `limits` are [rows, groups], for runs of neighbouring columns.
        """
        nearest, level_values = nearest_codes(levels), np.array(levels, np.float32)
        groups = self.order // (rows.shape[1] // scales.shape[1])
        scales, inverses, limits = (one.T.copy() for one in (scales, inverse(scales), limits))
        # A column holds its weights until it is rounded, and its errors from then on.
        columns = rows.T[self.order]
        corrections, codes = np.zeros_like(columns), np.empty(columns.shape, np.uint8)

        def round_columns(start: int, stop: int) -> None:
            if stop - start > 1:
                middle = (start + stop) // 2
                round_columns(start, middle)
                shares = self.shares[start:middle, middle:stop]
                corrections[middle:stop] += np.dot(shares.T, columns[start:middle])
                round_columns(middle, stop)
                return
            group, wanted = groups[start], corrections[start]
            np.maximum(np.minimum(wanted, limits[group], out=wanted), -limits[group], out=wanted)
            wanted += columns[start]
            wanted *= inverses[group]
            codes[self.order[start]] = chosen = nearest(wanted)
            columns[start] -= level_values.take(chosen) * scales[group]

        round_columns(0, len(columns))
        return codes.T
