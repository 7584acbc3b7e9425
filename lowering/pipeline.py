"""The passes between the builder's graph and a target's, in order."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from lowering.ops.catalog import embed_bodies
from lowering.ops.record import Type
from lowering.ops.standard import type_of
from lowering.passes.add_caches import add_growing_caches, add_in_place_caches
from lowering.passes.choices import Precision
from lowering.passes.choose_cache_type import choose_cache_type
from lowering.passes.editing import set_type
from lowering.passes.encode_weights import encode_weights
from lowering.passes.fuse_gated_residual import fuse_gated_residual
from lowering.passes.fuse_loop_gate import fuse_loop_gate
from lowering.passes.inline_bodies import inline_bodies
from lowering.passes.join_attention_inputs import join_attention_inputs
from lowering.passes.move_padding import move_padding
from lowering.passes.pack_panels import pack_panels
from lowering.passes.split_blocks import split_blocks
from lowering.passes.trim_positions import trim_positions
from lowering.passes.use_stock_ops import use_stock_ops
from lowering.passes.verify_graph import verify_graph
from lowering.targets import SPARE_SLOTS, Target


def lower(model: ir.Model, target: Target, precision: Precision) -> None:
    """Turn the builder's graph, in place, into the one that is written."""
    for _ in stages(model, target, precision):
        verify_graph(model)
    if target.own_ops:
        embed_bodies(model)
    else:
        inline_bodies(model)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    if target.in_place_cache:
        # genai takes last-position logits only if they are declared so. More can be asked for.
        logits = type_of(model.graph.outputs[0])
        set_type(model.graph.outputs[0], Type(logits.dtype, (logits.shape[0], 1, logits.width)))


def stages(model: ir.Model, target: Target, precision: Precision) -> Iterator[str]:
    """Run the passes one at a time, giving each one's name when it is done."""
    fuse_loop_gate(model)
    yield "fuse_loop_gate"
    fuse_gated_residual(model)
    yield "fuse_gated_residual"
    encode_weights(model, precision, target.weight_types, target.every_layout)
    yield "encode_weights"
    if target.in_place_cache:
        move_padding(model, to_the_left=not target.stock_ops)
        yield "move_padding"
        cache_type = choose_cache_type(model.graph) if target.own_ops else ir.DataType.FLOAT
        add_in_place_caches(model, cache_type)
        yield "add_caches"
        trim_positions(model, SPARE_SLOTS, padded_on_the_right=target.stock_ops)
        yield "trim_positions"
    else:
        add_growing_caches(model)
        yield "add_caches"
    if target.own_ops:
        pack_panels(model)
        yield "pack_panels"
    else:
        split_blocks(model, target.stock_ops)
        yield "split_blocks"
    if target.stock_ops:
        use_stock_ops(model)
        yield "use_stock_ops"
        join_attention_inputs(model)
        yield "join_attention_inputs"
