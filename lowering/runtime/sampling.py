"""Choosing the next token from one row of logits.

This runs beside every decoding step, on up to 150,000 logits, so nothing here sorts them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError, refuse

_FLOAT32 = np.finfo(np.float32)
_LANES = 512
_NUMBERS_A_PLACE = 0x9E3779B97F4A7C15  # odd, as PCG's states are alike a large power of 2 apart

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
        weights = _softmax_weights(logits, self.temperature)
        if self.top_k is not None and self.top_k < logits.size:
            weights *= logits >= np.partition(logits, -self.top_k)[-self.top_k]
        nucleus_weight = self.top_p * float(weights.sum()) if self.top_p < 1 else None
        if self.min_p:
            weights *= weights >= self.min_p
        if nucleus_weight is None:
            return _draw(weights, random)
        return _draw_from_nucleus(logits, weights, nucleus_weight, random)


class Sampler:
    """Picks the tokens of one text in turn, and remembers them for the repetition penalty.

    Each place in the text has random numbers of its own, so a draft model can use them in advance.
    """

    def __init__(self, sampling: Sampling, seed: np.random.SeedSequence, prompt: list[int]) -> None:
        self._sampling, self._picked = sampling, 0
        self._bits = np.random.PCG64(seed)
        self._random, self._first_state = np.random.Generator(self._bits), self._bits.state
        self._seen = None if sampling.repetition_penalty == 1 else np.unique(prompt)

    def pick(self, logits: NDArray[np.float32]) -> int:
        token = self._sampling.pick(self._penalized(logits, ()), self._random_at(0))
        self._picked += 1
        if self._seen is not None and token not in self._seen:
            self._seen = np.append(self._seen, token)
        return token

    def foresee(self, logits: NDArray[np.float32], after: Sequence[int]) -> tuple[int, float]:
        """Return the token that these logits would give once the tokens `after` had been picked.

        With it comes a confidence from 0 to 1, which is high if slightly different logits would
        give the same token. When greedy, that is the token's probability.
        """
        logits, temperature = self._penalized(logits, after), self._sampling.temperature
        token = self._sampling.pick(logits, self._random_at(len(after)))
        weights = _softmax_weights(logits, max(temperature, 1))
        if not temperature:
            return token, float(weights[token] / weights.sum())
        luck = _luck(_LANES, self._random_at(len(after))) ** min(temperature, 1)
        return token, float(weights[token] * luck[token % _LANES] / (_lane_sums(weights) @ luck))

    def _random_at(self, ahead: int) -> np.random.Generator:
        """Set the generator to the numbers of the place that is `ahead` of the next token's."""
        if self._sampling.temperature:
            self._bits.state = self._first_state
            self._bits.advance((self._picked + ahead) * _NUMBERS_A_PLACE)
        return self._random

    def _penalized(self, logits: NDArray[np.float32], also: Sequence[int]) -> NDArray[np.float32]:
        if self._seen is None:
            return logits
        seen = np.append(self._seen, also) if also else self._seen
        logits, penalty = logits.copy(), self._sampling.repetition_penalty
        repeats = logits[seen].astype(np.float64)
        penalized = np.where(repeats < 0, repeats * penalty, repeats / penalty)
        logits[seen] = penalized.clip(_FLOAT32.min, _FLOAT32.max)
        return logits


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
    while True:
        token = _draw(weights, random)
        weights = weights * (logits > logits[token])
        if float(weights.sum()) < nucleus_weight:
            return token


def _draw(weights: NDArray[np.float32], random: np.random.Generator) -> int:
    """Draw a lane, which is every 512th token, and then a token within it.

    Each draw is a race that the greatest product of weight and luck wins. Unlike a search in
    running sums, it mostly has the same winner when a draft model's weights run it with the same
    luck. Lanes need far fewer random numbers than tokens would, and keep common tokens apart.
    """
    lane = int((_lane_sums(weights) * _luck(_LANES, random)).argmax())
    members = weights[lane::_LANES]
    return lane + _LANES * int((members * _luck(members.size, random)).argmax())


def _lane_sums(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    rest = weights.size % _LANES
    whole = weights.size - rest
    sums: NDArray[np.float32] = weights[:whole].reshape(-1, _LANES).sum(axis=0)
    sums[:rest] += weights[whole:]
    return sums


def _luck(count: int, random: np.random.Generator) -> NDArray[np.float64]:
    """Draw factors with which each runner wins a race in proportion to its weight."""
    return 1 / (random.standard_exponential(count) + float(_FLOAT32.tiny))
