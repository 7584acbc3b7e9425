"""Store each matrix as panels, and have the panel ops read it."""

import onnx_ir as ir

from lowering.ops.linear import EMBEDDING, LINEAR
from lowering.ops.panels import PANEL_EMBEDDING, PANEL_LINEAR, PANEL_WIDTH, panel_count, to_panels
from lowering.passes.editing import replace, set_tensor, weight_of
from lowering.passes.encode_weights import matrices
from lowering.passes.weights import Weight, WeightTensor

_PANEL_OPS = {LINEAR.name: PANEL_LINEAR, EMBEDDING.name: PANEL_EMBEDDING}


def pack_panels(model: ir.Model) -> None:
    for matrix in matrices(model.graph):
        weight = weight_of(matrix)
        set_tensor(matrix, WeightTensor(_as_panels(weight)))
        for node in matrix.consumers():
            replace(node, _PANEL_OPS[node.op_type], *node.inputs, row_count=weight.shape[0])


def _as_panels(weight: Weight) -> Weight:
    rows, depth = weight.shape
    return Weight(
        (panel_count(rows), depth, PANEL_WIDTH),
        weight.dtype,
        lambda start, stop: to_panels(
            weight.rows(start * PANEL_WIDTH, min(stop * PANEL_WIDTH, rows))
        ),
    )
