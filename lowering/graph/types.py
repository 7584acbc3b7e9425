"""The types that a node's op gives its outputs."""

import onnx_ir as ir

from lowering.ops.catalog import OPS
from lowering.ops.record import DOMAIN, ShapeError, Type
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
