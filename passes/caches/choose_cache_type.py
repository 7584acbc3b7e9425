"""A cache is float16 only where that costs no more than the weights' own rounding."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from lowering.graph.editing import weight_of
from lowering.graph.parameters import parameters
from lowering.weights.lazy import Weight
from lowering.weights.roles import Role

# Some Qwen models add or multiply a few key channels by hundreds. Float16 would then keep little of
# what tells one key from another.
_KEY_TERMS = (Role.KEY_BIAS, Role.KEY_SCALE)
_LARGEST_KEY_TERM = 16


def choose_cache_type(graph: ir.Graph) -> ir.DataType:
    return cache_type((one.role, weight_of(value)) for value, one in parameters(graph).items())


def cache_type(weights: Iterable[tuple[Role, Weight]]) -> ir.DataType:
    """Choose by the model's weights as stored. Only those that shift or scale keys are read."""
    for role, weight in weights:
        if (role.is_matrix and weight.is_float32) or (role in _KEY_TERMS and blurs_keys(weight)):
            return ir.DataType.FLOAT
    return ir.DataType.FLOAT16


def blurs_keys(term: Weight) -> bool:
    return bool(np.abs(term.whole()).max() > _LARGEST_KEY_TERM)
