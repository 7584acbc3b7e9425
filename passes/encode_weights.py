"""Choose the type that each weight matrix is stored in."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.ops.linear import EMBEDDING, LINEAR
from lowering.passes.choices import Precision
from lowering.passes.editing import nodes_of, set_tensor, weight_of
from lowering.passes.errors import LoweringError
from lowering.passes.weights import BFLOAT16, FLOAT16, FLOAT32, Weight, WeightTensor, all_finite

_TYPES = {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16}


def matrices(graph: ir.Graph) -> list[ir.Value]:
    """The initializers that products and embeddings read, each once."""
    read = (node.inputs[1] for node in nodes_of(graph, LINEAR, EMBEDDING))
    return [matrix for matrix in dict.fromkeys(read) if matrix is not None]


def encode_weights(
    model: ir.Model, precision: Precision, native: Collection[str], every_layout: bool
) -> None:
    """`keep` widens only a type that the target does not compute with."""
    for matrix in matrices(model.graph):
        weight = weight_of(matrix)
        if precision != "keep":
            weight = _converted(weight, precision, str(matrix.name))
        elif ("quantized" if weight.quantization else weight.dtype.name) not in native:
            weight = weight.widened()
        set_tensor(matrix, WeightTensor(weight))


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
