"""The training graph, in standard ops: a batch and the weights in, the loss and gradients out."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from lowering.graph.editing import add_input, make_node
from lowering.model.builder import build_graph
from lowering.model.decoder import Decoder
from lowering.ops.model.loss import CROSS_ENTROPY
from lowering.ops.standard import type_of
from lowering.passes.checks.verify_graph import verify_graph
from lowering.passes.differentiate import differentiate
from lowering.passes.fusions.fuse_gated_residual import fuse_gated_residual
from lowering.passes.fusions.fuse_loop_gate import fuse_loop_gate
from lowering.passes.inline_bodies import inline_bodies
from lowering.weights.lazy import Weight


def training_graph(
    decoder: Decoder, weights: Mapping[str, Weight], trained: Sequence[str]
) -> ir.Model:
    """Build the graph that gives the loss, and the gradient of each trained weight.

    Every weight is a float32 input under its own name, so none is read here.
    """
    model = build_graph(decoder, {name: weight.widened() for name, weight in weights.items()})
    fuse_loop_gate(model)
    fuse_gated_residual(model)
    _add_loss(model.graph)
    differentiate(model, trained)
    verify_graph(model)
    for name in weights:
        value = model.graph.initializers.pop(name)
        value.const_value = None
        model.graph.inputs.append(value)
    inline_bodies(model)
    # A gradient body answers for all its inputs, frozen weights included.
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    return model


def _add_loss(graph: ir.Graph) -> None:
    targets = add_input(graph, "targets", type_of(graph.inputs[0]))
    node = make_node(CROSS_ENTROPY, graph.outputs.pop(), targets)
    graph.append(node)
    node.outputs[0].name = "loss"
    graph.outputs.append(node.outputs[0])
