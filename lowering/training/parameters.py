"""The float32 weights and gradients, which onnxruntime and Adam share with no copies."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.machine import available_memory
from lowering.weights.lazy import FLOAT32, Weight

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Parameters:
    weights: Mapping[str, Floats]
    gradients: Mapping[str, Floats]
    flat_trained: Floats
    """The memory of the trained weights, end to end."""
    flat_gradient: Floats
    """The memory of their gradients, in the same order."""


def load_parameters(weights: Mapping[str, Weight], trained: Collection[str]) -> Parameters:
    _check_memory(weights, trained)
    shapes = {name: weights[name].shape for name in trained}
    frozen_shapes = {name: weight.shape for name, weight in weights.items() if name not in trained}
    flat_trained, arrays = _allocate(shapes)
    flat_gradient, gradients = _allocate(shapes)
    arrays |= _allocate(frozen_shapes)[1]
    for name, weight in weights.items():
        start = 0
        for piece in weight.pieces():
            arrays[name][start : start + len(piece)] = piece
            start += len(piece)
    return Parameters(arrays, gradients, flat_trained, flat_gradient)


def _check_memory(weights: Mapping[str, Weight], trained: Collection[str]) -> None:
    """A trained number also has a gradient and Adam's two moments."""
    needed = FLOAT32.itemsize * sum(
        math.prod(weight.shape) * (4 if name in trained else 1) for name, weight in weights.items()
    )
    if needed > (available := available_memory()):
        raise LoweringError(
            f"training needs over {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is "
            "available; a tensor that `trainable` leaves out needs a quarter as much"
        )


def _allocate(shapes: Mapping[str, tuple[int, ...]]) -> tuple[Floats, dict[str, Floats]]:
    """One array, and a part of it in each shape."""
    ends = np.cumsum([0, *map(math.prod, shapes.values())])
    flat = np.zeros(ends[-1], np.float32)
    spans = zip(shapes.items(), ends, ends[1:], strict=False)
    return flat, {name: flat[start:end].reshape(shape) for (name, shape), start, end in spans}
