"""Random sizes and values for the ops' sample cases."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray


def size(random: Generator, most: int) -> int:
    """From 1 to `most`, evenly on a log scale, so that both tails and full tiles come up."""
    return int((most + 1) ** random.random())


def normal(random: Generator, *shape: int) -> NDArray[np.float32]:
    return random.standard_normal(shape, np.float32)


def activations(random: Generator, width: int, most_tokens: int = 40) -> NDArray[np.float32]:
    return normal(random, size(random, 3), size(random, most_tokens), width)


def matrix(random: Generator, outputs: int, inputs: int) -> NDArray[Any]:
    """In any of the types that weights are stored in, scaled to keep products near 1."""
    stored = (np.float32, np.float16, ml_dtypes.bfloat16)[random.integers(3)]
    values: NDArray[Any] = normal(random, outputs, inputs) / np.sqrt(inputs)
    return values.astype(stored)
