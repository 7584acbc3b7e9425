"""The reference's rotary speeds, in float64, from the definitions of the scalings."""

import math
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from lowering.model.parts.positions import Rope
from lowering.rope import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    PerPairScaling,
    ProportionalScaling,
    YarnScaling,
)


def speeds_and_amplitude(rope: Rope, tokens: int) -> tuple[NDArray[np.float64], float]:
    """Radians per position for each pair, and the length of the vector that turns."""
    pairs = np.arange(int(rope.head_width * rope.turned_share) // 2)
    speeds = np.float_power(rope.theta, -pairs / len(pairs))
    match scaling := rope.scaling:
        case None:
            return speeds, 1.0
        case LinearScaling():
            return speeds / scaling.factor, 1.0
        case PerPairScaling():
            return speeds / scaling.divisors, 1.0
        case ProportionalScaling():
            return speeds * (pairs + 1 <= scaling.turning_share * len(pairs)) / scaling.factor, 1.0
        case LongRopeScaling():
            is_long = tokens > scaling.original_context
            stretch = math.log(max(scaling.factor, 1)) / math.log(scaling.original_context)
            length = scaling.attention_factor or (1 + stretch) ** 0.5
            return speeds / (scaling.long_divisors if is_long else scaling.short_divisors), length
        case Llama3Scaling():
            turns = speeds * scaling.original_context / math.tau
            ramp = scaling.low_frequency_factor, scaling.high_frequency_factor
            return speeds * np.interp(turns, ramp, (1 / scaling.factor, 1)), 1.0
        case YarnScaling():
            ramp = _yarn_ramp(scaling, len(pairs), rope.theta)
            return speeds * np.interp(pairs, ramp, (1, 1 / scaling.factor)), _yarn_length(scaling)
    assert_never(scaling)


def _yarn_ramp(scaling: YarnScaling, pair_count: int, theta: float) -> tuple[float, float]:
    """The pairs that make `beta_fast` and `beta_slow` turns in the original context."""
    turns = np.array([scaling.beta_fast, scaling.beta_slow])
    fast, slow = pair_count * np.log(scaling.original_context / math.tau / turns) / np.log(theta)
    if scaling.truncate:
        fast, slow = np.floor(fast), np.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pair_count - 1)
    return fast, slow if slow != fast else slow + 0.001


def _yarn_length(scaling: YarnScaling) -> float:
    def grown(rate: float) -> float:
        return 1 + rate * math.log(scaling.factor) / 10 if scaling.factor > 1 else 1

    if scaling.mscale and scaling.mscale_all_dim:
        return scaling.attention_factor or grown(scaling.mscale) / grown(scaling.mscale_all_dim)
    return scaling.attention_factor or grown(1)
