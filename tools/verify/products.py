"""A quantized export's products, in which one loud channel must not drown the others.

Each weight may be within its bound, and each input rounded to 8 bits as it should be, and the
product still be lost. A loud channel multiplies its column's error, and coarsens its whole group.
Sizes here treat a matrix's columns as orthogonal, so they cost no second product.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lowering.tools.verify.arithmetic import lengths
from lowering.tools.verify.mixing import mixed
from lowering.tools.verify.report import Check, Place
from lowering.tools.verify.rounding import Floats, Rounding
from lowering.tools.verify.stored import Stored
from lowering.weights.lazy import Weight

_SAMPLED_ROWS = 128
_BYTE_NOISE = 0.005  # the share of a product that rounding either side to 8 bits usually costs
# Trained models have milder outliers in the residual stream, which exports do not take apart.
_MOST_NOISE, _MOST_NOISE_BESIDE_LOUD = 8 * _BYTE_NOISE, 2 * _BYTE_NOISE
_WEIGHT_ROOM, _LEAST_WEIGHT_ERROR = 2.5, 2 * _BYTE_NOISE
# A norm's scale over the median: past the first it is loud, or past the second with a weak column.
_LOUD, _LOUD_IF_WEAK, _WEAK = 80, 24, 1 / 8
_TINY = np.finfo(np.float32).tiny

_NORMS = {
    **dict.fromkeys(["attention.query", "attention.key", "attention.value"], "attention_norm"),
    **dict.fromkeys(["feed_forward.gate", "feed_forward.up"], "feed_forward_norm"),
    **dict.fromkeys(["language_model_head", "token_embedding"], "final_norm"),
}


@dataclass(frozen=True)
class Product:
    stored: Stored
    matrix: Weight
    sizes: Floats
    """The length of each of the source's columns, over some rows."""
    errors: Floats
    """The length of each column's error, over the same rows."""
    usual_error: float
    """The share of a product that those errors cost, if no channel is louder than another."""
    loud: NDArray[np.bool_]
    """The channels that the norm before the matrix makes far larger than the rest."""

    def rounded(self, x: Floats, rounding: Rounding) -> Floats:
        """The input, with no more noise than a true export may add to it."""
        noise = self._input_noise(x, rounding)
        most = _MOST_NOISE_BESIDE_LOUD if self.loud.any() else _MOST_NOISE
        room = most * lengths(x * np.where(self.loud, 0, self.sizes))
        excused = np.minimum(room / np.maximum(lengths(noise * self.sizes), _TINY), 1)
        return x + noise * excused.astype(np.float32)[:, None]

    def magnification(self, x: Floats) -> NDArray[np.float64]:
        """For each token, the weights' error in its product, over that with even channels."""
        shares = lengths(x * self.errors) / np.maximum(lengths(x * self.sizes), _TINY)
        return shares / max(self.usual_error, _LEAST_WEIGHT_ERROR)

    def _input_noise(self, x: Floats, rounding: Rounding) -> Floats:
        """A rotated matrix's input is balanced and mixed, and then rounded a span at a time."""
        if (rotated := self.stored.rotated) is None:
            return rounding.product_input(x) - x
        balanced, span = x * rotated.balance, self.stored.span
        if outliers := self.stored.outliers:
            balanced[:, outliers.channels] = 0
        given = mixed(balanced, span)
        return mixed(rounding.product_input(given, span) - given, span) / rotated.balance


def quantized_products(
    matrices: Iterable[str], source: Mapping[str, Weight], stored: Mapping[str, Stored]
) -> dict[str, Product]:
    """One for each matrix, if any is quantized."""
    if not any(held.code_bits for held in stored.values()):
        return {}
    return {name: _product(name, source, stored[name]) for name in matrices}


def judge_magnification(matrix: str, place: Place | None, tokens: NDArray[np.float64]) -> Check:
    return Check(
        subject=matrix,
        place=place,
        error=np.median(tokens),
        allowed=_WEIGHT_ROOM,
        detail="the factor by which loud channels magnify its error, at the median token,",
    )


def _product(name: str, source: Mapping[str, Weight], stored: Stored) -> Product:
    matrix = stored.multiplied()
    start = max(matrix.shape[0] - _SAMPLED_ROWS, 0) // 2
    extent = start, min(start + _SAMPLED_ROWS, matrix.shape[0])
    true, held = (weight.widened().rows(*extent) for weight in (source[name], matrix))
    sizes, errors = np.linalg.norm(true, axis=0), np.linalg.norm(held - true, axis=0)
    # A balance is the export's own choice, so the errors that it enlarges must not count as usual.
    units = stored.rotated.balance if stored.rotated else 1
    usual = np.linalg.norm(errors / units) / max(np.linalg.norm(sizes / units), _TINY)
    return Product(stored, matrix, sizes, errors, float(usual), _loud(name, source, sizes))


def _loud(name: str, source: Mapping[str, Weight], sizes: Floats) -> NDArray[np.bool_]:
    for reader, norm in _NORMS.items():
        scale = source.get(name.replace(f"{reader}.weight", f"{norm}.scale"))
        if name.endswith(f"{reader}.weight") and scale:
            scales = np.abs(scale.widened().whole())
            limits = np.where(sizes < _WEAK * np.median(sizes), _LOUD_IF_WEAK, _LOUD)
            loud: NDArray[np.bool_] = scales > limits * np.median(scales[scales > 0])
            return loud
    return np.zeros(len(sizes), bool)
