"""Choose the type that each weight matrix is stored in."""

from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.choices import Precision
from lowering.errors import LoweringError
from lowering.graph.editing import set_tensor, weight_of
from lowering.ops.catalog import record_of
from lowering.passes.weights.separate_outliers import separate_outliers
from lowering.quantizer.layout_choice import choose_layout, choose_rotated_layout
from lowering.quantizer.rounding import Layouts, Quantizer, rounded_matrices
from lowering.weights.lazy import BFLOAT16, FLOAT16, FLOAT32, Weight, WeightTensor, all_finite

EVERY_TYPE = frozenset({"float32", "float16", "bfloat16", "quantized"})
FLOAT32_OR_CODES = frozenset({"float32", "quantized"})

_TYPES = {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16}
_BITS: dict[Precision, Literal[4, 8]] = {"int8": 8, "int4": 4}


class Encoding(NamedTuple):
    """What the user chose for the weights."""

    precision: Precision
    quantizer: Quantizer = rounded_matrices


def matrices(graph: ir.Graph) -> list[ir.Value]:
    """Return the weight matrices that the graph's ops read, each once."""
    ours = ((node, op) for node in graph if (op := record_of(node)) and op.matrices)
    read = (node.inputs[place] for node, op in ours for place in op.places(op.matrices))
    return [matrix for matrix in dict.fromkeys(read) if matrix is not None]


def encode_weights(
    model: ir.Model, encoding: Encoding, native: Collection[str], rotated: bool
) -> None:
    """Quantize or convert each matrix. `rotated` is the format that only our CPU kernels read.

    `keep` widens only a type that is not `native`, as the target's products cannot read it.
    """
    graph, precision = model.graph, encoding.precision
    layouts = _new_layouts(graph, _BITS[precision], rotated) if precision in _BITS else {}
    if precision not in _TYPES:
        coded = [m for m in matrices(graph) if m in layouts or weight_of(m).quantization]
        separate_outliers(graph, coded)
    quantized = encoding.quantizer(graph, layouts) if layouts else {}
    for matrix in matrices(graph):
        weight = weight_of(matrix)
        if matrix in quantized:
            weight = quantized[matrix]
        elif precision in _TYPES:
            weight = _converted(weight, precision, str(matrix.name))
        elif ("quantized" if weight.quantization else weight.dtype.name) not in native:
            weight = weight.widened()
        set_tensor(matrix, WeightTensor(weight))


def _new_layouts(graph: ir.Graph, bits: Literal[4, 8], rotated: bool) -> Layouts:
    """Choose for the matrices that a layout can hold in fewer bits. The others are kept."""
    layouts: Layouts = {}
    for matrix in matrices(graph):
        layout = choose_rotated_layout(matrix, bits) if rotated else choose_layout(matrix, bits)
        codes = weight_of(matrix).quantization
        if layout and (codes is None or layout.bits < codes.layout.bits):
            layouts[matrix] = layout
    return layouts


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
