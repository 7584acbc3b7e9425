"""Multiply outlier channels apart from a quantized matrix, by the source's own columns.

    y = quantized(x * others) + x[channels] @ columns.T

`others` is 0 at those channels and 1 elsewhere. The quantized matrix stays whole, so a GGUF's codes
are kept, and a tied embedding still has every column.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.graph.editing import add_initializer, insert_before, replace, weight_of
from lowering.ops.model.linear import LINEAR
from lowering.quantizer.outliers import Channels, find_outliers
from lowering.weights.lazy import FLOAT32, Weight, WeightTensor


def separate_outliers(graph: ir.Graph, matrices: list[ir.Value]) -> None:
    """The matrices are those that will be stored as codes. They still hold the source's weights."""
    for matrix, channels in find_outliers(graph, matrices).items():
        weight, name = weight_of(matrix), f"{matrix.name}.outliers"
        mask = np.ones(weight.shape[1], FLOAT32)
        mask[channels] = 0
        others = add_initializer(graph, f"{name}.others", ir.Tensor(mask))
        indices = add_initializer(graph, f"{name}.channels", ir.Tensor(channels))
        columns = add_initializer(graph, name, WeightTensor(_columns(weight, channels)))
        for node in [node for node in matrix.consumers() if node.op_type == LINEAR.name]:
            (quiet,) = insert_before(node, "Mul", node.inputs[0], others).outputs
            (bulk,) = insert_before(node, LINEAR, quiet, matrix).outputs
            (loud,) = insert_before(node, "Gather", node.inputs[0], indices, axis=2).outputs
            (exact,) = insert_before(node, LINEAR, loud, columns).outputs
            replace(node, "Add", bulk, exact)


def _columns(weight: Weight, channels: Channels) -> Weight:
    def whole() -> NDArray[Any]:
        return np.concatenate([rows[:, channels] for rows in weight.pieces()]).astype(FLOAT32)

    return Weight.computed((weight.shape[0], len(channels)), whole)
