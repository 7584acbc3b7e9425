"""Every node's types follow from its op's rule. This runs after each pass."""

import onnx_ir as ir

from lowering.graph.types import inferred_types
from lowering.ops.record import ShapeError, require
from lowering.ops.standard import type_of


def verify_graph(model: ir.Model) -> None:
    graph = model.graph
    defined = {*graph.inputs, *graph.initializers.values()}
    for node in graph:
        require(defined.issuperset(node.inputs), f"{node.name} reads a value before it is made")
        declared, inferred = list(map(type_of, node.outputs)), inferred_types(node)
        if declared != inferred:
            raise ShapeError(f"{node.name} is declared as {declared}, but gives {inferred}")
        defined.update(node.outputs)
    require(defined.issuperset(graph.outputs), "an output is never made")
