"""Hand onnxruntime's attention one tensor of query, key and value, and let it rotate them.

A step then has fewer nodes, and one product in place of three. The file keeps each weight apart,
and onnxruntime joins them as it loads.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lowering.graph.editing import insert_before, nodes_of, producer_of, replace
from lowering.ops.catalog import record_of
from lowering.ops.model.positions import ROTARY_TABLE
from lowering.ops.model.rowwise import ROTARY
from lowering.ops.onnxruntime.attention import (
    GROUP_ATTENTION,
    JOIN,
    ROTARY_GROUP_ATTENTION,
    ROTARY_HEAD_WIDTH_STEP,
    WHOLE_ROTARY_TABLE,
)
from lowering.ops.onnxruntime.products import CONTRIB_LINEAR, NBITS_LINEAR
from lowering.ops.standard import attributes_of, type_of

_LARGEST_TABLE = 1 << 24


def join_attention_inputs(model: ir.Model, on_device: bool) -> None:
    for table in nodes_of(model.graph, ROTARY_TABLE):
        _join_readers(model.graph, table, on_device)
    RemoveUnusedNodesPass()(model)


def _join_readers(graph: ir.Graph, table: ir.Node, on_device: bool) -> None:
    """Rewrite each attention whose query and key are rotated by this table's angles."""
    frequencies = table.inputs[1]
    # Padding can take a batch's columns past the context, but not to twice it.
    length, pairs = 2 * int(graph.metadata_props["maximum_context"]), type_of(frequencies).width
    if 2 * pairs % ROTARY_HEAD_WIDTH_STEP or length * pairs > _LARGEST_TABLE:
        return
    whole = insert_before(
        table, WHOLE_ROTARY_TABLE, frequencies, **attributes_of(table), length=length
    )

    for attention in nodes_of(graph, GROUP_ATTENTION):
        query, key, value, *rest = attention.inputs
        parts = [_before_rotation(query, table), _before_rotation(key, table), value]
        if None in parts:
            continue
        joined = _one_product(attention, parts)
        if joined is None and on_device:
            continue  # onnxruntime 1.30's CUDA Concat copies its sizes from the host in every run
        joined = joined or insert_before(attention, JOIN, *parts, axis=2)
        inputs = [*joined.outputs, *rest, *whole.outputs]
        replace(attention, ROTARY_GROUP_ATTENTION, *inputs, **attributes_of(attention))


def _before_rotation(rotated: ir.Value | None, table: ir.Node) -> ir.Value | None:
    """Return what was rotated, if this comes straight from a Rotary on the table's angles.

    Anything else in between, such as a scale, would be lost. It must also have no other reader, as
    a later loop's gate and global branch are of its query.
    """
    rotary = producer_of(rotated)
    matches = record_of(rotary) is ROTARY and list(rotary.inputs[1:]) == list(table.outputs)
    return rotary.inputs[0] if matches and len(rotary.successors()) == 1 else None


def _one_product(place: ir.Node, parts: list[ir.Value | None]) -> ir.Node | None:
    """Join products of one kind and one input, on weights that nothing else reads, or give None."""
    products = list(map(producer_of, parts))
    op = {CONTRIB_LINEAR.name: CONTRIB_LINEAR, NBITS_LINEAR.name: NBITS_LINEAR}.get(
        products[0].op_type
    )
    kinds = {
        (
            node.op_type,
            type_of(node.inputs[-1]).dtype,
            *map(attributes_of(node).get, ("bits", "group")),
        )
        for node in products
    }
    weights = list(zip(*(node.inputs[1:] for node in products), strict=False))
    one_input = len({node.inputs[0] for node in products}) == 1
    if (
        op is None
        or len(kinds) > 1
        or not one_input
        or any(w and len(w.uses()) > 1 for w in weights[0])
    ):
        return None
    joined = [insert_before(place, JOIN, *three, axis=0).outputs[0] for three in weights]
    attributes = attributes_of(products[0])
    if op is NBITS_LINEAR:
        attributes["outputs"] = type_of(joined[0]).shape[0]
    return insert_before(place, op, products[0].inputs[0], *joined, **attributes)
