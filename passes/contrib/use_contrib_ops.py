"""Move attention, matrix products and residual norms onto onnxruntime's contrib ops."""

import onnx_ir as ir

from lowering.errors import LoweringError
from lowering.graph.editing import insert_before, nodes_of, replace, take_over
from lowering.ops.cache.in_place import CACHED_ATTENTION
from lowering.ops.cache.loop_attention import LOOP_ATTENTION
from lowering.ops.cache.padding import COLUMN_COUNT
from lowering.ops.model.attention import ATTENTION
from lowering.ops.model.linear import LINEAR
from lowering.ops.model.rowwise import RMS_NORM
from lowering.ops.onnxruntime.attention import (
    FLOAT_GROUP_ATTENTION,
    GROUP_ATTENTION,
    HEAD_WIDTH_STEP,
    SHARED_ATTENTION,
    WIDEST_CUDA_HEAD,
)
from lowering.ops.onnxruntime.products import ADD_NORM, CONTRIB_LINEAR
from lowering.ops.record import Op
from lowering.ops.standard import attributes_of, type_of
from lowering.passes.caches.add_caches import type_of_caches
from lowering.passes.caches.move_padding import last_places


def use_contrib_ops(model: ir.Model, on_device: bool) -> None:
    graph = model.graph
    attentions = nodes_of(graph, CACHED_ATTENTION, ATTENTION)
    lacking = on_device and type_of_caches(graph) == ir.DataType.FLOAT
    on_our_kernel = lacking or bool(nodes_of(graph, LOOP_ATTENTION))
    for node in attentions:
        _check_head_width(type_of(node.inputs[-2]).width, on_our_kernel)
        if lacking:
            _check_fits_our_kernel(node)
    (columns,) = insert_before(attentions[0], COLUMN_COUNT, attentions[0].inputs[-1]).outputs
    appending, last = FLOAT_GROUP_ATTENTION if lacking else GROUP_ATTENTION, last_places(graph)
    for node in attentions:
        _replace_attention(node, appending, last, columns)
    for node in nodes_of(graph, LINEAR):
        replace(node, CONTRIB_LINEAR, *node.inputs)
    for node in nodes_of(graph, RMS_NORM):
        _fuse_residual(node)


def _check_head_width(width: int, on_our_kernel: bool) -> None:
    if width % HEAD_WIDTH_STEP:
        raise LoweringError(
            f"the head width ({width}) is not a multiple of {HEAD_WIDTH_STEP}, which "
            "onnxruntime's GroupQueryAttention needs; use the target 'cpu' or 'onnx'"
        )
    if on_our_kernel and width > WIDEST_CUDA_HEAD:
        raise LoweringError(
            f"the head width ({width}) is over {WIDEST_CUDA_HEAD}, the most that the target 'cuda' "
            "takes in IQuest's loop or in float32"
        )


def _check_fits_our_kernel(node: ir.Node) -> None:
    if "cap" in node.attributes or node.op_type == ATTENTION.name:
        feature = "capped scores" if "cap" in node.attributes else "a cache that is read twice"
        raise LoweringError(
            f"in float32, the target 'cuda' has no attention with {feature}; use the precision "
            "bf16 or fp16"
        )


def _replace_attention(node: ir.Node, appending: Op, *lengths: ir.Value) -> None:
    *tensors, _mask = node.inputs
    query, cache = type_of(tensors[0]), type_of(tensors[-1])
    attributes = attributes_of(node) | {
        "query_heads": query.width // cache.width,
        "heads": cache.shape[1],
        "window": node.attributes.get_int("window") or -1,
    }
    op = SHARED_ATTENTION if node.op_type == ATTENTION.name else appending
    replace(node, op, *tensors, *lengths, **attributes)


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
