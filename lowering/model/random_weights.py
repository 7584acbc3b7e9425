"""Seeded random weights, for trying an architecture that has no checkpoint."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.model.decoder import Decoder
from lowering.weights.lazy import Weight
from lowering.weights.roles import Parameter

_ROWS_PER_DRAW = 32


def random_weights(decoder: Decoder, seed: int, dtype: np.dtype[Any]) -> dict[str, Weight]:
    """Draw lazy weights, scaled so that activations stay near 1 and gates spread over (0, 1)."""
    if not isinstance(seed, int) or isinstance(seed, bool) or seed < 0:
        raise LoweringError(f"the seed for random weights ({seed!r}) is not a whole number from 0")
    return {name: _random(one, seed, dtype) for name, one in decoder.parameters.items()}


def _random(parameter: Parameter, seed: int, dtype: np.dtype[Any]) -> Weight:
    name, shape, role, _ = parameter
    mean = 1.0 if role.is_scale else 0.0
    spread = shape[1] ** -0.5 if len(shape) == 2 else 0.1

    def draw(index: int) -> NDArray[np.float32]:
        # Each run of rows has its own seed, so its values do not depend on how the rest is read.
        random = np.random.default_rng([seed, zlib.crc32(name.encode()), index])
        return random.standard_normal((_ROWS_PER_DRAW, *shape[1:]), np.float32)

    def rows(start: int, stop: int) -> NDArray[Any]:
        first, skip = divmod(start, _ROWS_PER_DRAW)
        drawn = np.concatenate([draw(i) for i in range(first, (stop - 1) // _ROWS_PER_DRAW + 1)])
        values: NDArray[Any] = drawn[skip : skip + stop - start] * spread + mean
        return values.astype(dtype)

    return Weight(shape, dtype, rows)
