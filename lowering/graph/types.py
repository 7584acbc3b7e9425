"""What a node's op says of the node: its outputs' types, and its reach."""

import onnx_ir as ir

from lowering.ops.catalog import OPS
from lowering.ops.record import DOMAIN, ShapeError, Type
from lowering.ops.standard import STANDARD_OPS, attributes_of, type_of
from lowering.ops.traits import Reach


def reach_of(node: ir.Node) -> Reach:
    if node.domain == DOMAIN:
        return OPS[node.op_type].reach
    return STANDARD_OPS[node.op_type].reach(node)


def inferred_types(node: ir.Node) -> list[Type]:
    try:
        if node.domain != DOMAIN:
            return [STANDARD_OPS[node.op_type].rule(node)]
        types = OPS[node.op_type].rule(*map(type_of, node.inputs), **attributes_of(node))
    except ShapeError as error:
        given = ", ".join(str(list(type_of(value).shape)) for value in node.inputs)
        raise ShapeError(f"{node.op_type} {node.name}: expected {error}; got {given}") from None
    return types if isinstance(types, list) else [types]
