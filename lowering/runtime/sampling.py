"""Choosing the next token from one row of logits.

This runs beside every decoding step, on up to 150,000 logits, so nothing here sorts them.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from lowering.passes.errors import LoweringError, refuse

_FLOAT32 = np.finfo(np.float32)
_BLOCK = 512

# exp is many times slower where it underflows, and a chance of e^-80 is as good as none.
_LOWEST_EXPONENT = -80.0


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p. Tokens that tie with the last one kept are kept too."""

    temperature: float = 0.0
    """0 always picks the likeliest token."""
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        faults = []
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            faults.append(f"temperature ({self.temperature!r}) must be finite, and 0 or more")
        if self.top_k is not None and not (isinstance(self.top_k, Integral) and self.top_k >= 1):
            faults.append(f"top_k ({self.top_k!r}) must be a whole number, 1 or more")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            faults.append(f"top_p ({self.top_p!r}) must be above 0, and at most 1")
        refuse("sampling", faults)

    def pick(self, logits: NDArray[np.float32], random: np.random.Generator) -> int:
        if not np.isfinite(logits).all():
            raise LoweringError("the model gave NaN or infinite logits, so no token can be picked")
        if self.temperature == 0:
            return int(logits.argmax())
        if self.top_k is None or self.top_k >= logits.size:
            return self._sample(logits, random)
        kept = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        return int(kept[self._sample(logits[kept], random)])

    def _sample(self, logits: NDArray[np.float32], random: np.random.Generator) -> int:
        weights = _softmax_weights(logits, self.temperature)
        if self.top_p == 1:
            return _draw(weights, random)
        return _draw_from_nucleus(logits, weights, self.top_p * float(weights.sum()), random)


def _softmax_weights(logits: NDArray[np.float32], temperature: float) -> NDArray[np.float32]:
    """In proportion to the probabilities. The largest is 1."""
    with np.errstate(over="ignore"):
        exponents: NDArray[np.float32] = logits - logits.max()
        exponents /= np.clip(np.float32(temperature), _FLOAT32.tiny, _FLOAT32.max)
    np.maximum(exponents, _LOWEST_EXPONENT, out=exponents)
    return np.exp(exponents, out=exponents)


def _draw_from_nucleus(
    logits: NDArray[np.float32],
    weights: NDArray[np.float32],
    nucleus_weight: float,
    random: np.random.Generator,
) -> int:
    """Draw until a token lands in the nucleus, which leaves its tokens their relative chances.

    A token is inside when those likelier than it do not fill the nucleus. A miss rules out every
    token that is no likelier, so the next draw is among fewer, and the likeliest always hits.
    """
    index = _draw(weights, random)
    likelier = np.flatnonzero(logits > logits[index])
    weights = weights[likelier]
    if float(weights.sum()) < nucleus_weight:
        return index
    return int(likelier[_draw_from_nucleus(logits[likelier], weights, nucleus_weight, random)])


def _draw(weights: NDArray[np.float32], random: np.random.Generator) -> int:
    """A block and then a token within it: plain sums are vectorised, and running sums are not."""
    if weights.size <= _BLOCK:
        running = weights.cumsum(dtype=np.float64)
        return int(running.searchsorted(random.random() * running[-1]))
    start = _BLOCK * _draw(np.add.reduceat(weights, np.arange(0, weights.size, _BLOCK)), random)
    return start + _draw(weights[start : start + _BLOCK], random)
