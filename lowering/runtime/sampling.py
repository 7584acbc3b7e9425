"""Choosing the next token from one row of logits.

This runs beside every decoding step, on up to 150,000 logits, so nothing here sorts them.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError, refuse

_FLOAT32 = np.finfo(np.float32)
_BLOCK = 512

# exp is many times slower where it underflows, and a chance of e^-80 is as good as none.
_LOWEST_EXPONENT = -80.0


@dataclass(frozen=True)
class Sampling:
    """The penalty, temperature, top-k, top-p and min-p, applied in that order as in transformers.

    Tokens that tie with the last one kept are kept too.
    """

    temperature: float = 0.0
    """0 always picks the likeliest token."""
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    """Leaves out the tokens that have less than this share of the likeliest one's chance."""
    repetition_penalty: float = 1.0
    """Divides the logit of each token in the context, or multiplies it if it is negative."""

    def __post_init__(self) -> None:
        faults = []
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            faults.append(f"temperature ({self.temperature!r}) must be finite, and 0 or more")
        if self.top_k is not None and not (isinstance(self.top_k, Integral) and self.top_k >= 1):
            faults.append(f"top_k ({self.top_k!r}) must be a whole number, 1 or more")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            faults.append(f"top_p ({self.top_p!r}) must be above 0, and at most 1")
        if not (isinstance(self.min_p, Real) and 0 <= self.min_p <= 1):
            faults.append(f"min_p ({self.min_p!r}) must be from 0 to 1")
        penalty = self.repetition_penalty
        if not (isinstance(penalty, Real) and 0 < penalty < math.inf):
            faults.append(f"repetition_penalty ({penalty!r}) must be finite, and above 0")
        refuse("sampling", faults)

    def pick(self, logits: NDArray[np.float32], random: np.random.Generator) -> int:
        """Pick a token from logits that have had the penalty already."""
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
        nucleus_weight = self.top_p * float(weights.sum()) if self.top_p < 1 else None
        if self.min_p:
            weights *= weights >= self.min_p
        if nucleus_weight is None:
            return _draw(weights, random)
        return _draw_from_nucleus(logits, weights, nucleus_weight, random)


class Sampler:
    """Picks the tokens of one text in turn, and remembers them for the repetition penalty."""

    def __init__(self, sampling: Sampling, random: np.random.Generator, prompt: list[int]) -> None:
        self._sampling, self._random = sampling, random
        self._seen = None if sampling.repetition_penalty == 1 else np.unique(prompt)

    def pick(self, logits: NDArray[np.float32]) -> int:
        if self._seen is None:
            return self._sampling.pick(logits, self._random)
        logits, penalty = logits.copy(), self._sampling.repetition_penalty
        repeats = logits[self._seen].astype(np.float64)
        penalized = np.where(repeats < 0, repeats * penalty, repeats / penalty)
        logits[self._seen] = penalized.clip(_FLOAT32.min, _FLOAT32.max)
        token = self._sampling.pick(logits, self._random)
        if token not in self._seen:
            self._seen = np.append(self._seen, token)
        return token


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
