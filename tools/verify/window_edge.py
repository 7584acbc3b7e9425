"""Is a window exactly as long as it should be?

One key more among thousands changes a block's output by less than rounding does. But the change
has a known direction, and noise has none: so regress the export's error on that change. The slope
is 0 for the right window, and 1 for the wrong one.
"""

from dataclasses import dataclass

import numpy as np

from lowering.tools.verify.arithmetic import lengths
from lowering.tools.verify.probe import tokens_past
from lowering.tools.verify.reference import Stage
from lowering.tools.verify.report import Check, Place
from lowering.tools.verify.rounding import Floats

_FEWEST_TOKENS = 8
_STANDARD_ERRORS = 6
_FLOAT32_NOISE = 2**-20  # below this, the change is the reference's own rounding


@dataclass(frozen=True)
class Edge:
    window: int
    check: Check
    resolved: bool
    """Whether a wrong window would have failed the check."""


def check_edge(stage: Stage, place: Place, exact: Floats, actual: Floats) -> Edge | None:
    """None unless the block has a window, and enough tokens lie past it."""
    if not (window := stage.window) or len(exact) < window + _FEWEST_TOKENS:
        return None
    start, checks = max(window, len(exact) - tokens_past(window)), []
    for rival in filter(None, (window - 1, window + 1)):
        slope, doubt = _regress(actual[start:], stage.output(rival, start), exact[start:])
        checks.append(
            Check(
                subject=f"the window of {place}",
                place=place,
                error=np.clip(slope, 0, 1),  # a wrong window gives no more, so the rest is noise
                allowed=max(_STANDARD_ERRORS * doubt, 0.5),
                detail=f"the likeness to a window of {rival}, in place of {window},",
            )
        )
    resolved = all(check.allowed < 0.75 for check in checks)
    return Edge(window, max(checks, key=lambda check: check.share), resolved)


def _regress(actual: Floats, rival: Floats, exact: Floats) -> tuple[float, float]:
    """The slope, and its standard error."""
    change = rival - exact
    sizes = lengths(change)
    if not (total := np.square(sizes).sum()):
        return 0, np.inf
    products = np.einsum("tc,tc->t", actual - exact, change, dtype=np.float64)
    slope = products.sum() / total
    residuals = products - slope * np.square(sizes)
    # The first holds if tokens differ in their noise, and the others if one token has most weight.
    variances = (
        np.square(residuals).sum() / total,
        np.square(residuals[sizes > 0] / sizes[sizes > 0]).mean(),
        np.square(_FLOAT32_NOISE * lengths(exact)).mean(),
    )
    return slope, np.sqrt(max(variances) / total)
