"""A cache is float16 only where that costs no more than the weights' own rounding."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from lowering.graph.editing import weight_of
from lowering.passes.weights.encode_weights import matrices
from lowering.passes.weights.separate_outliers import OUTLIER_COLUMNS
from lowering.weights.lazy import Weight

# Some Qwen models add or multiply a few key channels by hundreds. Float16 would then keep little of
# what tells one key from another.
_KEY_TERMS = ("attention.key.bias", "attention.key_norm.scale")
_LARGEST_KEY_TERM = 16


def choose_cache_type(graph: ir.Graph) -> ir.DataType:
    terms = {
        n: weight_of(value) for n, value in graph.initializers.items() if n.endswith(_KEY_TERMS)
    }
    whole = [m for m in matrices(graph) if not str(m.name).endswith(OUTLIER_COLUMNS)]
    return cache_type(map(weight_of, whole), terms)


def cache_type(stored_matrices: Iterable[Weight], weights: Mapping[str, Weight]) -> ir.DataType:
    """Of `weights`, only those that shift or scale the keys are read."""
    terms = (weight for name, weight in weights.items() if name.endswith(_KEY_TERMS))
    if any(matrix.is_float32 for matrix in stored_matrices) or any(map(blurs_keys, terms)):
        return ir.DataType.FLOAT
    return ir.DataType.FLOAT16


def blurs_keys(term: Weight) -> bool:
    return bool(np.abs(term.whole()).max() > _LARGEST_KEY_TERM)
