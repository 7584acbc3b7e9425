"""Store each matrix as panels, and have the panel ops read it."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.graph.editing import add_initializer, replace, set_tensor, weight_of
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
from lowering.ops.cpu.rotated_panels import ROTATED_EMBEDDING, ROTATED_LINEAR, to_rotated_panels
from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.passes.weights.encode_weights import matrices
from lowering.weights.lazy import Weight, WeightTensor

_PANEL_OPS = {LINEAR.name: PANEL_LINEAR, EMBEDDING.name: PANEL_EMBEDDING}
_QUANTIZED_OPS = {LINEAR.name: QUANTIZED_LINEAR, EMBEDDING.name: QUANTIZED_EMBEDDING}
_ROTATED_OPS = {LINEAR.name: ROTATED_LINEAR, EMBEDDING.name: ROTATED_EMBEDDING}


def pack_panels(model: ir.Model) -> None:
    balances: dict[Weight, ir.Value] = {}
    for matrix in matrices(model.graph):
        weight = weight_of(matrix)
        ops, more, attributes = _PANEL_OPS, [], {"row_count": weight.shape[0]}
        if weight.quantization:
            ops = _QUANTIZED_OPS
            attributes |= layout_attributes(weight.quantization.layout)
        elif weight.rotation:
            if (balance := weight.rotation.balance) not in balances:
                name = f"{matrix.name}.balance"
                balances[balance] = add_initializer(model.graph, name, WeightTensor(balance))
            ops, more = _ROTATED_OPS, [balances[balance]]
            attributes |= vars(weight.rotation.layout)
        set_tensor(matrix, WeightTensor(_as_panels(weight)))
        for node in matrix.consumers():
            replace(node, ops[node.op_type], *node.inputs, *more, **attributes)


def _as_panels(weight: Weight) -> Weight:
    rows, depth = weight.shape

    def panels(start: int, stop: int) -> NDArray[Any]:
        extent = start * PANEL_WIDTH, min(stop * PANEL_WIDTH, rows)
        if weight.quantization:
            return to_quantized_panels(weight.quantization.rows(*extent))
        if weight.rotation:
            return to_rotated_panels(weight.rotation.rows(*extent))
        return to_panels(weight.rows(*extent))

    if (codes := weight.quantization or weight.rotation) is None:
        return Weight((panel_count(rows), depth, PANEL_WIDTH), weight.dtype, panels)
    shape = panel_count(rows), depth // codes.layout.span, PANEL_WIDTH * codes.layout.span_bytes
    return Weight(shape, np.dtype(np.uint8), panels)
