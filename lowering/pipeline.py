"""The passes between the builder's graph and a target's, in order."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from lowering.ops.catalog import embed_bodies
from lowering.passes.add_caches import add_growing_caches, add_in_place_caches
from lowering.passes.choices import Precision
from lowering.passes.editing import weight_of
from lowering.passes.encode_weights import encode_weights, matrices
from lowering.passes.fuse_gated_residual import fuse_gated_residual
from lowering.passes.fuse_loop_gate import fuse_loop_gate
from lowering.passes.inline_bodies import inline_bodies
from lowering.passes.pack_panels import pack_panels
from lowering.passes.trim_positions import trim_positions
from lowering.passes.verify_graph import verify_graph
from lowering.passes.weights import FLOAT32
from lowering.targets import Target


def lower(model: ir.Model, target: Target, precision: Precision) -> None:
    """Turn the builder's graph, in place, into the one that is written."""
    for _ in stages(model, target, precision):
        verify_graph(model)
    if target.own_ops:
        embed_bodies(model)
    else:
        inline_bodies(model)
    NameFixPass()(model)


def stages(model: ir.Model, target: Target, precision: Precision) -> Iterator[str]:
    """Run the passes one at a time, giving each one's name when it is done."""
    fuse_loop_gate(model)
    yield "fuse_loop_gate"
    fuse_gated_residual(model)
    yield "fuse_gated_residual"
    encode_weights(model, precision, target.weight_types, target.every_layout)
    yield "encode_weights"
    if target.in_place_cache:
        add_in_place_caches(model, _cache_type(model))
        yield "add_caches"
        trim_positions(model)
        yield "trim_positions"
    else:
        add_growing_caches(model)
        yield "add_caches"
    if target.own_ops:
        pack_panels(model)
        yield "pack_panels"


def _cache_type(model: ir.Model) -> ir.DataType:
    """Float32 weights are computed in float32 throughout. Narrower ones get a 16-bit cache."""
    weights = map(weight_of, matrices(model.graph))
    wide = any(weight.dtype == FLOAT32 and not weight.quantization for weight in weights)
    return ir.DataType.FLOAT if wide else ir.DataType.FLOAT16
