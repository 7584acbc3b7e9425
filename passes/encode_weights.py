"""Choose the type that each weight matrix is stored in."""

from collections.abc import Collection
from functools import partial
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.ops.linear import EMBEDDING, LINEAR
from lowering.ops.quantized import Layout
from lowering.passes.choices import Precision
from lowering.passes.choose_layouts import choose_layout
from lowering.passes.editing import nodes_of, set_tensor, weight_of
from lowering.passes.errors import LoweringError
from lowering.passes.quantize import quantize
from lowering.passes.quantize_importance import Importance
from lowering.passes.weights import BFLOAT16, FLOAT16, FLOAT32, Weight, WeightTensor, all_finite

_TYPES = {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16}
_BITS: dict[Precision, Literal[4, 8]] = {"int8": 8, "int4": 4}


def matrices(graph: ir.Graph) -> list[ir.Value]:
    """The initializers that products and embeddings read, each once."""
    read = (node.inputs[1] for node in nodes_of(graph, LINEAR, EMBEDDING))
    return [matrix for matrix in dict.fromkeys(read) if matrix is not None]


def encode_weights(
    model: ir.Model, precision: Precision, native: Collection[str], every_layout: bool
) -> None:
    """`keep` widens only a type that the target does not compute with."""
    quantized = (
        _quantized(model.graph, _BITS[precision], every_layout) if precision in _BITS else {}
    )
    for matrix in matrices(model.graph):
        weight = weight_of(matrix)
        if matrix in quantized:
            weight = quantized[matrix]
        elif precision in _TYPES:
            weight = _converted(weight, precision, str(matrix.name))
        elif ("quantized" if weight.quantization else weight.dtype.name) not in native:
            weight = weight.widened()
        set_tensor(matrix, WeightTensor(weight))


def _quantized(graph: ir.Graph, bits: Literal[4, 8], every_layout: bool) -> dict[ir.Value, Weight]:
    """The matrices that a layout can hold. The others are left to `keep`."""
    importance, results = Importance(graph), {}
    for matrix in matrices(graph):
        weight, name = weight_of(matrix), str(matrix.name)
        layout = choose_layout(matrix, bits, every_layout)
        if weight.quantization and weight.quantization.layout.bits <= (layout or Layout(8)).bits:
            results[matrix] = weight
        elif layout:
            columns = partial(importance.of, name, weight.shape[1])
            results[matrix] = quantize(weight, layout, columns, name)
    return results


def _converted(weight: Weight, precision: Precision, name: str) -> Weight:
    dtype = _TYPES[precision]

    def convert(values: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            converted = values.astype(FLOAT32, copy=False).astype(dtype, copy=False)
        if not all_finite(converted):
            raise LoweringError(
                f"weight {name} has values too large for {precision}; use the precision 'keep'"
            )
        return converted

    return (
        weight
        if weight.dtype == dtype and not weight.quantization
        else weight.mapped(convert, dtype)
    )
