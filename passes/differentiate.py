"""Reverse-mode differentiation: walk the graph backwards, and apply each op's gradient rule."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lowering.graph.editing import add_initializer, make_node, shared_integers
from lowering.graph.parameters import role_of
from lowering.ops.backward import backward, differentiated
from lowering.ops.catalog import OPS
from lowering.ops.record import Op, require
from lowering.ops.standard import attributes_of, type_of


def gradient_name(weight: str) -> str:
    return f"gradient.{weight}"


def differentiate(model: ir.Model, weights: Sequence[str]) -> None:
    """Add an output for each named weight: the gradient of the loss, the graph's one output."""
    graph = model.graph
    (loss,) = graph.outputs
    gradients = {loss: add_initializer(graph, "loss.gradient", ir.tensor(np.float32(1)))}
    for node in reversed(list(graph)):
        if (d := gradients.get(node.outputs[0])) is None:
            continue
        rule = {"Add": _through_sum, "Mul": _through_factor}.get(node.op_type, _through_op)
        for value, part in rule(node, d):
            if value in gradients:  # it has several readers: loops, tied weights, residuals
                (part,) = _append(node, "Add", gradients[value], part)
            gradients[value] = part
    for name in weights:
        gradient = gradients[graph.initializers[name]]
        gradient.name = gradient_name(name)
        graph.outputs.append(gradient)
    RemoveUnusedNodesPass()(model)


def _through_op(node: ir.Node, d: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
    op, inputs = OPS[node.op_type], list(filter(None, node.inputs))
    attributes = attributes_of(node)
    parts = _append(node, backward(op), d, *inputs, **attributes)
    places = differentiated(op, list(map(type_of, inputs)))
    return zip((inputs[place] for place in places), parts, strict=True)


def _through_sum(node: ir.Node, d: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
    """A residual gets the sum's gradient as it is, and a bias gets its total over the tokens."""
    for term in filter(None, node.inputs):
        if type_of(term) == type_of(d):
            yield term, d
        else:
            require(type_of(term).shape == type_of(d).shape[2:], "a residual or a bias")
            assert node.graph is not None
            by_token = shared_integers(node.graph, 0, 1)
            yield term, _append(node, "ReduceSum", d, by_token, keepdims=0)[0]


def _through_factor(node: ir.Node, d: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Multiply the gradient by the constant that the value was multiplied by."""
    x, factor = filter(None, node.inputs)
    require(factor.is_initializer() and not role_of(factor), "a product with a constant")
    yield x, _append(node, "Mul", d, factor)[0]


def _append(
    origin: ir.Node, op: Op | str, *inputs: ir.Value, **attributes: object
) -> Sequence[ir.Value]:
    """Add a node at the graph's end, in the same loop and block as `origin`."""
    node = make_node(op, *inputs, **attributes)
    node.metadata_props.update(origin.metadata_props)
    assert origin.graph is not None
    origin.graph.append(node)
    return node.outputs
