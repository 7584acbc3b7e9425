"""How fast each rotary pair turns."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class LinearScaling:
    factor: float
    kind: Literal["linear"] = "linear"


RopeScaling = LinearScaling


def rotary_frequencies(
    head_width: int, theta: float, scaling: RopeScaling | None
) -> tuple[NDArray[np.float32], float]:
    """Radians per position for each pair, and the amplitude of the sines and cosines."""
    frequencies = theta ** -(np.arange(0, head_width, 2) / head_width)
    if scaling:
        frequencies = frequencies / scaling.factor
    return frequencies.astype(np.float32), 1.0
