"""Have a product on panels add its result to the residual stream as it writes it."""

import onnx_ir as ir

from lowering.graph.editing import nodes_of, replace
from lowering.ops.catalog import OPS
from lowering.ops.cpu.fused_products import WITH_RESIDUAL
from lowering.ops.standard import attributes_of, type_of


def fuse_residuals(model: ir.Model) -> None:
    for product in nodes_of(model.graph, *WITH_RESIDUAL):
        (y,), (x, panels, *rest) = product.outputs, product.inputs
        if y.is_graph_output() or [use.node.op_type for use in y.uses()] != ["Add"]:
            continue
        ((add, place),) = y.uses()
        residual = add.inputs[1 - place]
        if type_of(residual) == type_of(y):
            fused = WITH_RESIDUAL[OPS[product.op_type]]
            replace(add, fused, x, panels, residual, *rest, **attributes_of(product))
            model.graph.remove(product, safe=True)
