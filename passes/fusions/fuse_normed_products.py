"""Make one node of a norm and the products that read it: query, key and value, or gate and up.

It runs after trimming, and leaves a norm whose readers need different positions.
"""

from typing import Any

import onnx_ir as ir

from lowering.graph.editing import insert_before, nodes_of, replace, take_over
from lowering.ops.catalog import OPS, record_of
from lowering.ops.cpu.fused_products import GATE_UP, QUERY_KEY_VALUE
from lowering.ops.model.rowwise import GEGLU, RMS_NORM, SWIGLU
from lowering.ops.standard import attributes_of, type_of


def fuse_normed_products(model: ir.Model) -> None:
    order = {node: place for place, node in enumerate(model.graph)}
    for norm in nodes_of(model.graph, RMS_NORM):
        (normed,) = norm.outputs
        products = sorted(normed.consumers(), key=lambda node: order.get(node, 0))
        whole_token = type_of(norm.inputs[1]).width == type_of(normed).width
        if normed.is_graph_output() or not whole_token or not _are_like_products(products):
            continue
        fuse = _fuse_gate_up if len(products) == 2 else _fuse_query_key_value
        if len(products) in (2, 3) and fuse(norm, products):
            model.graph.remove(norm, safe=True)


def _are_like_products(nodes: list[ir.Node]) -> bool:
    """Tell whether the nodes are products that differ only in their matrices and their rows."""
    if not all(record_of(node) in GATE_UP for node in nodes):
        return False
    kinds = [
        (node.op_type, type_of(node.inputs[1]).dtype, node.inputs[2:], _layout(node))
        for node in nodes
    ]
    return all(kind == kinds[0] for kind in kinds)


def _fuse_gate_up(norm: ir.Node, products: list[ir.Node]) -> bool:
    outputs = [product.outputs[0] for product in products]
    readers = {use.node for output in outputs for use in output.uses()}
    if [record_of(reader) for reader in readers] not in ([SWIGLU], [GEGLU]):
        return False
    (unit,) = readers
    if set(unit.inputs) != set(outputs) or any(one.is_graph_output() for one in outputs):
        return False
    gate, up = unit.predecessors()
    inputs = *norm.inputs, gate.inputs[1], *up.inputs[1:]
    attributes = attributes_of(norm) | attributes_of(gate)
    if record_of(unit) is GEGLU:
        attributes["gelu"] = 1
    replace(unit, GATE_UP[OPS[gate.op_type]], *inputs, **attributes)
    assert norm.graph is not None
    norm.graph.remove(products, safe=True)
    return True


def _fuse_query_key_value(norm: ir.Node, products: list[ir.Node]) -> bool:
    query, key, value = products
    if (key_rows := type_of(key.outputs[0]).width) != type_of(value.outputs[0]).width:
        return False
    inputs = *norm.inputs, query.inputs[1], key.inputs[1], *value.inputs[1:]
    attributes = attributes_of(norm) | attributes_of(query) | {"key_rows": key_rows}
    fused = insert_before(norm, QUERY_KEY_VALUE[OPS[query.op_type]], *inputs, **attributes)
    for product, output in zip(products, fused.outputs, strict=True):
        take_over(product, output)
    return True


def _layout(product: ir.Node) -> dict[str, Any]:
    return attributes_of(product) | {"row_count": None}
