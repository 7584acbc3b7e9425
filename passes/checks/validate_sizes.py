"""Sizes are positive, and they and their products are within limits, before anything is built."""

import math
from collections.abc import Iterator

from lowering.errors import Fault
from lowering.passes.checks.settings import Settings

LIMITS = {
    "vocabulary_size": 1 << 22,
    "maximum_context": 1 << 24,  # positions are exact in float32 up to here
    "model_width": 1 << 17,
    "query_head_count": 1 << 12,
    "key_value_head_count": 1 << 12,
    "head_width": 1 << 12,
    "block_count": 1 << 10,
    "feed_forward_width": 1 << 20,
    "loop_count": 1 << 6,
}

PRODUCT_LIMITS = {
    ("block_count", "loop_count"): 1 << 12,
    ("query_head_count", "head_width"): 1 << 17,
    ("vocabulary_size", "model_width"): 1 << 35,
    ("block_count", "model_width", "model_width"): 1 << 40,
    ("block_count", "model_width", "feed_forward_width"): 1 << 40,
    ("block_count", "model_width", "query_head_count", "head_width"): 1 << 40,
}

# Epsilon and theta are computed with in float32, so they must be ordinary numbers there.
_SMALLEST_NUMBER, _LARGEST_NUMBER = 2.0**-126, 2.0**127


def validate_sizes(settings: Settings) -> Iterator[Fault]:
    sound = {}
    for field, limit in LIMITS.items():
        if (size := settings.values.get(field)) is None:
            continue
        if size <= 0:
            yield settings.fault(f"{{{field}}} is not positive")
        elif size > limit:
            yield settings.fault(f"{{{field}}} is over the limit of {limit}")
        else:
            sound[field] = size

    for fields, limit in PRODUCT_LIMITS.items():
        if sound.keys() >= set(fields) and math.prod(sound[field] for field in fields) > limit:
            product = " x ".join(f"{{{field}}}" for field in fields)
            yield settings.fault(f"{product} is over the limit of {limit}")

    for field in ("rms_norm_epsilon", "rope_theta", "window_rope_theta"):
        number = settings.values.get(field)
        if number is not None and not _SMALLEST_NUMBER <= number <= _LARGEST_NUMBER:
            yield settings.fault(f"{{{field}}} is not a finite, positive float32 number")
