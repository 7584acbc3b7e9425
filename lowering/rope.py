"""How fast each rotary pair turns.

The arithmetic is float32, step by step as in transformers. A frequency is multiplied by positions
in the hundred thousands, so its last bit shows in the logits.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, assert_never

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, ConfigDict, Field, StrictBool, with_config

from lowering.errors import LoweringError

_Ratio = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=1e-6, le=1e6)]
_RatioOrZero = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=0, le=1e6)]
_Context = Annotated[int, Field(gt=1, le=1 << 24)]

# A scaling that was made in Python is checked like one that was read from a file.
_CHECKED = ConfigDict(extra="forbid", revalidate_instances="always")


@with_config(_CHECKED)
@dataclass(frozen=True)
class LinearScaling:
    """Every pair turns `factor` times more slowly."""

    factor: _Ratio
    kind: Literal["linear"] = "linear"


@with_config(_CHECKED)
@dataclass(frozen=True)
class Llama3Scaling:
    """Slow pairs are slowed by `factor` and fast ones are kept, with a ramp over their turns."""

    factor: _Ratio
    original_context: _Context
    low_frequency_factor: _Ratio
    """Pairs that turn less often than this in the original context are slowed in full."""
    high_frequency_factor: _Ratio
    """Pairs that turn more often than this are kept."""
    kind: Literal["llama3"] = "llama3"


@with_config(_CHECKED)
@dataclass(frozen=True)
class YarnScaling:
    """Like `Llama3Scaling`, but the ramp is over the pairs' indices, and the amplitude grows."""

    factor: _Ratio
    original_context: _Context
    beta_fast: _Ratio = 32.0
    """Pairs that turn more often than this in the original context are kept."""
    beta_slow: _Ratio = 1.0
    """Pairs that turn less often than this are slowed in full."""
    truncate: StrictBool = True
    """Whether the ramp starts and ends at whole pairs."""
    attention_factor: _Ratio | None = None
    """The amplitude. None derives it from `factor`."""
    mscale: _RatioOrZero = 0.0
    mscale_all_dim: _RatioOrZero = 0.0
    """With `mscale`, shapes the derived amplitude. Both are ignored if either is zero."""
    kind: Literal["yarn"] = "yarn"


@with_config(_CHECKED)
@dataclass(frozen=True)
class PerPairScaling:
    """Each pair is slowed by its own divisor."""

    divisors: tuple[_Ratio, ...]
    kind: Literal["per_pair"] = "per_pair"


@with_config(_CHECKED)
@dataclass(frozen=True)
class LongRopeScaling:
    """Each pair has one divisor for sequences within the original context, and one for the rest."""

    short_divisors: tuple[_Ratio, ...]
    long_divisors: tuple[_Ratio, ...]
    original_context: _Context
    factor: _Ratio
    """How far the context was stretched."""
    attention_factor: _Ratio | None = None
    """The amplitude, at any length. None derives it from `factor`."""
    kind: Literal["longrope"] = "longrope"


@with_config(_CHECKED)
@dataclass(frozen=True)
class ProportionalScaling:
    """Only the fastest pairs turn, `factor` times more slowly. The others stand still."""

    turning_share: Annotated[float, Field(strict=True, ge=0, le=1)] = 1.0
    factor: _Ratio = 1.0
    kind: Literal["proportional"] = "proportional"


_Scaling = (
    LinearScaling
    | Llama3Scaling
    | YarnScaling
    | PerPairScaling
    | LongRopeScaling
    | ProportionalScaling
)


def _ramp_in_order(scaling: _Scaling) -> _Scaling:
    match scaling:
        case Llama3Scaling() if scaling.high_frequency_factor <= scaling.low_frequency_factor:
            raise ValueError("the high frequency factor is not above the low one")
        case YarnScaling() if scaling.beta_fast < scaling.beta_slow:
            raise ValueError("beta_fast is below beta_slow")
    return scaling


RopeScaling = Annotated[_Scaling, Field(discriminator="kind"), AfterValidator(_ramp_in_order)]


def rotary_frequencies(
    head_width: int, theta: float, scaling: RopeScaling | None, long: bool = False
) -> tuple[NDArray[np.float32], float]:
    """Radians per position for each pair, and the amplitude of the sines and cosines.

    `long` says that the sequence has passed the original context, which only LongRoPE heeds.
    """
    exponents = np.arange(0, head_width, 2, dtype=np.float32) / head_width
    # Taken in float64 and rounded once, because float32 powers differ between processors.
    positions_per_radian = np.float_power(np.float32(theta), exponents).astype(np.float32)
    frequencies = np.reciprocal(positions_per_radian)
    match scaling:
        case None:
            return frequencies, 1.0
        case LinearScaling():
            return np.divide(frequencies, scaling.factor, dtype=np.float32), 1.0
        case Llama3Scaling():
            return _llama3(frequencies, scaling), 1.0
        case YarnScaling():
            kept = _yarn_share_kept(head_width, theta, scaling)
            slowed = np.reciprocal(positions_per_radian * scaling.factor)
            return slowed * (1 - kept) + frequencies * kept, yarn_amplitude(scaling)
        case PerPairScaling(divisors):
            return np.divide(
                frequencies, _for_each_pair(divisors, head_width), dtype=np.float32
            ), 1.0
        case LongRopeScaling():
            divisors = scaling.long_divisors if long else scaling.short_divisors
            slowed = np.reciprocal(positions_per_radian * _for_each_pair(divisors, head_width))
            growth = math.log(max(scaling.factor, 1), scaling.original_context)
            return slowed, scaling.attention_factor or math.sqrt(1 + growth)
        case ProportionalScaling():
            frequencies[int(scaling.turning_share * head_width // 2) :] = 0
            return np.divide(frequencies, scaling.factor, dtype=np.float32), 1.0
    assert_never(scaling)


def _for_each_pair(divisors: tuple[float, ...], head_width: int) -> NDArray[np.float32]:
    if len(divisors) != head_width // 2:
        raise LoweringError(
            f"rope_scaling has {len(divisors)} divisors, "
            f"but a head of width {head_width} has {head_width // 2} pairs"
        )
    return np.array(divisors, np.float32)


def _llama3(frequencies: NDArray[np.float32], scaling: Llama3Scaling) -> NDArray[np.float32]:
    wavelengths = np.reciprocal(frequencies) * math.tau
    turns = np.reciprocal(wavelengths) * scaling.original_context
    low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
    kept = np.clip((turns - low) / (high - low), 0, 1)
    scaled: NDArray[np.float32] = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    return scaled


def _yarn_share_kept(head_width: int, theta: float, scaling: YarnScaling) -> NDArray[np.float32]:
    if theta <= 1:
        raise LoweringError(f"YaRN rope scaling needs a rope_theta above 1, not {theta}")

    def pair_that_turns(times: float) -> float:
        return head_width / 2 * math.log(scaling.original_context / (times * math.tau), theta)

    first, last = pair_that_turns(scaling.beta_fast), pair_that_turns(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_width - 1)
    pairs = np.arange(head_width // 2, dtype=np.float32)
    # A ramp of no length is a step.
    kept: NDArray[np.float32] = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    return kept


def yarn_amplitude(scaling: YarnScaling) -> float:
    if scaling.attention_factor is not None:
        return scaling.attention_factor
    growth = 0.1 * math.log(max(scaling.factor, 1))
    if scaling.mscale and scaling.mscale_all_dim:
        return (1 + growth * scaling.mscale) / (1 + growth * scaling.mscale_all_dim)
    return 1 + growth
