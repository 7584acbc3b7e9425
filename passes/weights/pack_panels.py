"""Store each matrix as panels, and have the panel ops read it."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.graph.editing import replace, set_tensor, weight_of
from lowering.ops.cpu.panels import (
    PANEL_EMBEDDING,
    PANEL_LINEAR,
    PANEL_WIDTH,
    panel_count,
    to_panels,
)
from lowering.ops.cpu.quantized_panels import (
    QUANTIZED_EMBEDDING,
    QUANTIZED_LINEAR,
    layout_attributes,
    to_quantized_panels,
)
from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.passes.weights.encode_weights import matrices
from lowering.weights.lazy import Weight, WeightTensor

_PANEL_OPS = {LINEAR.name: PANEL_LINEAR, EMBEDDING.name: PANEL_EMBEDDING}
_QUANTIZED_OPS = {LINEAR.name: QUANTIZED_LINEAR, EMBEDDING.name: QUANTIZED_EMBEDDING}


def pack_panels(model: ir.Model) -> None:
    for matrix in matrices(model.graph):
        weight = weight_of(matrix)
        ops, attributes = _PANEL_OPS, {"row_count": weight.shape[0]}
        if weight.quantization:
            ops = _QUANTIZED_OPS
            attributes |= layout_attributes(weight.quantization.layout)
        set_tensor(matrix, WeightTensor(_as_panels(weight)))
        for node in matrix.consumers():
            replace(node, ops[node.op_type], *node.inputs, **attributes)


def _as_panels(weight: Weight) -> Weight:
    (rows, depth), codes = weight.shape, weight.quantization

    def panels(start: int, stop: int) -> NDArray[Any]:
        extent = start * PANEL_WIDTH, min(stop * PANEL_WIDTH, rows)
        return (
            to_quantized_panels(codes.rows(*extent)) if codes else to_panels(weight.rows(*extent))
        )

    if codes is None:
        return Weight((panel_count(rows), depth, PANEL_WIDTH), weight.dtype, panels)
    shape = panel_count(rows), depth // codes.layout.span, PANEL_WIDTH * codes.layout.span_bytes
    return Weight(shape, np.dtype(np.uint8), panels)
