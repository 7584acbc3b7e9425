"""A cache is float16 only where that costs no more than the weights' own rounding."""

import numpy as np
import onnx_ir as ir

from lowering.passes.editing import weight_of
from lowering.passes.encode_weights import matrices

# Some Qwen models add or multiply a few key channels by hundreds. Float16 would then keep little of
# what tells one key from another.
_KEY_TERMS = ("attention.key.bias", "attention.key_norm.scale")
_LARGEST_KEY_TERM = 16


def choose_cache_type(graph: ir.Graph) -> ir.DataType:
    terms = (value for name, value in graph.initializers.items() if name.endswith(_KEY_TERMS))
    if any(weight_of(matrix).is_float32 for matrix in matrices(graph)) or any(
        np.abs(weight_of(term).whole()).max() > _LARGEST_KEY_TERM for term in terms
    ):
        return ir.DataType.FLOAT
    return ir.DataType.FLOAT16
