"""The passes between the builder's graph and a target's, in order."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from lowering.choices import Precision
from lowering.graph.editing import set_type
from lowering.ops.catalog import OPS, embed_bodies
from lowering.ops.record import Type
from lowering.ops.standard import type_of
from lowering.passes.caches.add_caches import add_growing_caches, add_in_place_caches
from lowering.passes.caches.choose_cache_type import choose_cache_type
from lowering.passes.caches.move_padding import move_padding, move_padding_on_device
from lowering.passes.caches.trim_positions import trim_positions
from lowering.passes.checks.verify_graph import verify_graph
from lowering.passes.contrib.join_attention_inputs import join_attention_inputs
from lowering.passes.contrib.use_contrib_ops import use_contrib_ops
from lowering.passes.fusions.fuse_gated_residual import fuse_gated_residual
from lowering.passes.fusions.fuse_loop_attention import fuse_loop_attention
from lowering.passes.fusions.fuse_loop_gate import fuse_loop_gate
from lowering.passes.inline_bodies import inline_bodies
from lowering.passes.rounding.center_keys import center_keys
from lowering.passes.rounding.narrow_activations import choose_activation_type, narrow_activations
from lowering.passes.rounding.pad_rotary_table import pad_rotary_table
from lowering.passes.weights.encode_weights import encode_weights
from lowering.passes.weights.pack_panels import pack_panels
from lowering.passes.weights.store_as_nbits import store_as_nbits
from lowering.targets.records import SPARE_SLOTS, Target


def lower(model: ir.Model, target: Target, precision: Precision) -> None:
    """Turn the builder's graph, in place, into the one that is written."""
    for _ in stages(model, target, precision):
        verify_graph(model)
    if not target.own_ops:
        inline_bodies(model)
    elif target.contrib_ops:
        inline_bodies(model, {name for name, op in OPS.items() if target.provider in op.kernels})
    embed_bodies(model)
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
    encode_weights(model, precision, target.weight_types, every_layout=target.panels)
    yield "encode_weights"
    computed_in = choose_activation_type(model.graph) if target.on_device else ir.DataType.FLOAT
    if target.in_place_cache:
        yield from _cache_in_place(model, target, computed_in)
    else:
        add_growing_caches(model)
        yield "add_caches"
    if target.panels:
        pack_panels(model)
        yield "pack_panels"
        pad_rotary_table(model)
        yield "pad_rotary_table"
    else:
        store_as_nbits(model, target.contrib_ops, narrow=target.on_device)
        yield "store_as_nbits"
    if target.contrib_ops:
        use_contrib_ops(model, target.on_device)
        yield "use_contrib_ops"
        join_attention_inputs(model, target.on_device)
        yield "join_attention_inputs"
    if computed_in != ir.DataType.FLOAT:
        center_keys(model)
        yield "center_keys"
        narrow_activations(model, computed_in)
        yield "narrow_activations"


def _cache_in_place(model: ir.Model, target: Target, computed_in: ir.DataType) -> Iterator[str]:
    if target.on_device:
        move_padding_on_device(model)
    else:
        move_padding(model, to_the_left=not target.contrib_ops)
    yield "move_padding"
    # onnxruntime's attention keeps its cache in the type that it computes in.
    add_in_place_caches(
        model, computed_in if target.contrib_ops else choose_cache_type(model.graph)
    )
    yield "add_caches"
    if target.on_device:
        fuse_loop_attention(model)
        yield "fuse_loop_attention"
    trim_positions(model, SPARE_SLOTS, padded_on_the_right=target.contrib_ops)
    yield "trim_positions"
