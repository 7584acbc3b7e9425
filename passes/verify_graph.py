"""Every node's types follow from its op's rule. This runs after each pass."""

import onnx_ir as ir

from lowering.ops.catalog import OPS
from lowering.ops.record import DOMAIN, ShapeError, Type, require
from lowering.ops.standard import STANDARD_RULES, attributes_of, type_of


def inferred_types(node: ir.Node) -> list[Type]:
    try:
        if node.domain != DOMAIN:
            return [STANDARD_RULES[node.op_type](node)]
        types = OPS[node.op_type].rule(*map(type_of, node.inputs), **attributes_of(node))
    except ShapeError as error:
        given = ", ".join(str(list(type_of(value).shape)) for value in node.inputs)
        raise ShapeError(f"{node.op_type} {node.name}: expected {error}; got {given}") from None
    return types if isinstance(types, list) else [types]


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
