"""Every op of our domain, by name."""

import onnx_ir as ir

from lowering.ops import attention, linear, loop, panels, positions, quantized_panels, rowwise
from lowering.ops.record import DOMAIN, Op

OPS = {
    record.name: record
    for module in (attention, linear, loop, panels, positions, quantized_panels, rowwise)
    for record in vars(module).values()
    if isinstance(record, Op)
}


def embed_bodies(model: ir.Model) -> None:
    """Give the model the body of each of our ops that it calls, directly or from another body."""
    model.functions.clear()

    def embed(caller: ir.Graph | ir.Function) -> None:
        for node in caller:
            if node.domain == DOMAIN and node.op_identifier() not in model.functions:
                function = OPS[node.op_type].function()
                embed(function)
                model.functions[function.identifier()] = function

    embed(model.graph)
