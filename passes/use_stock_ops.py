"""Move attention, matrix products and residual norms onto stock onnxruntime's fused ops."""

import onnx_ir as ir

from lowering.ops.attention import ATTENTION
from lowering.ops.cache import CACHED_ATTENTION
from lowering.ops.linear import LINEAR
from lowering.ops.rowwise import RMS_NORM
from lowering.ops.standard import type_of
from lowering.ops.stock import ADD_NORM, STOCK_LINEAR
from lowering.ops.stock_attention import (
    GROUP_ATTENTION,
    HEAD_WIDTH_STEP,
    MASK_LENGTHS,
    SHARED_ATTENTION,
)
from lowering.passes.editing import insert_before, nodes_of, replace, take_over
from lowering.passes.errors import LoweringError


def use_stock_ops(model: ir.Model) -> None:
    graph = model.graph
    attentions = nodes_of(graph, CACHED_ATTENTION, ATTENTION)
    lengths = insert_before(attentions[0], MASK_LENGTHS, attentions[0].inputs[-1]).outputs
    for node in attentions:
        _replace_attention(node, *lengths)
    for node in nodes_of(graph, LINEAR):
        replace(node, STOCK_LINEAR, *node.inputs)
    for node in nodes_of(graph, RMS_NORM):
        _fuse_residual(node)


def _replace_attention(node: ir.Node, *lengths: ir.Value) -> None:
    *tensors, _mask = node.inputs
    query, cache = type_of(tensors[0]), type_of(tensors[-1])
    if cache.width % HEAD_WIDTH_STEP:
        raise LoweringError(
            f"the head width ({cache.width}) is not a multiple of {HEAD_WIDTH_STEP}, which "
            "onnxruntime's GroupQueryAttention needs; use the target 'cpu' or 'onnx'"
        )
    heads = {"query_heads": query.width // cache.width, "heads": cache.shape[1]}
    if node.op_type == ATTENTION.name:
        replace(node, SHARED_ATTENTION, *tensors, *lengths, **heads)
    else:
        window = node.attributes.get_int("window") or -1
        replace(node, GROUP_ATTENTION, *tensors, *lengths, **heads, window=window)


def _fuse_residual(norm: ir.Node) -> None:
    x, scale = norm.inputs
    add = x.producer() if x else None
    if add is None or add.op_type != "Add" or type_of(scale).width != type_of(x).width:
        return
    if any(type_of(addend) != type_of(x) for addend in add.inputs):
        return
    epsilon = norm.attributes.get_float("epsilon")
    normalized, total = insert_before(add, ADD_NORM, *add.inputs, scale, epsilon=epsilon).outputs
    take_over(norm, normalized)
    take_over(add, total)
