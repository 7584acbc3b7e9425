"""Reverse-mode differentiation: walk the graph backwards, and apply each op's gradient rule."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lowering.errors import LoweringError
from lowering.graph.editing import add_initializer, make_node, shared_constant, shared_integers
from lowering.ops.backward import backward, differentiated
from lowering.ops.catalog import record_of
from lowering.ops.record import Op, require
from lowering.ops.standard import attributes_of, type_of

_Parts = Iterator[tuple[ir.Value, ir.Value]]
"""Some of a node's inputs, each with the part of its gradient that comes through the node."""


def gradient_name(weight: str) -> str:
    return f"gradient.{weight}"


def differentiate(model: ir.Model, weights: Sequence[str]) -> None:
    """Add an output for each named weight: the gradient of the loss, the graph's one output."""
    graph = model.graph
    (loss,) = graph.outputs
    gradients = {loss: add_initializer(graph, "loss.gradient", ir.tensor(np.float32(1)))}
    affected: set[ir.Value | None] = {graph.initializers[name] for name in weights}
    for node in graph:
        if not affected.isdisjoint(node.inputs):
            affected.update(node.outputs)
    for node in reversed(list(graph)):
        if node.outputs[0] not in affected or (d := gradients.get(node.outputs[0])) is None:
            continue
        for value, part in _STANDARD_RULES.get(node.op_type, _through_op)(node, d):
            if value in gradients:  # it has several readers: loops, tied weights, residuals
                (part,) = _append(node, "Add", gradients[value], part)
            gradients[value] = part
    for name in weights:
        gradient = gradients[graph.initializers[name]]
        gradient.name = gradient_name(name)
        graph.outputs.append(gradient)
    RemoveUnusedNodesPass()(model)


def _through_op(node: ir.Node, d: ir.Value) -> _Parts:
    op, inputs = record_of(node), list(filter(None, node.inputs))
    if op is None or op.gradient is None:
        raise LoweringError(f"this model cannot be trained, as {node.op_type} has no gradient")
    attributes = attributes_of(node)
    parts = _append(node, backward(op), d, *inputs, **attributes)
    places = differentiated(op, list(map(type_of, inputs)))
    return zip((inputs[place] for place in places), parts, strict=True)


def _through_sum(node: ir.Node, d: ir.Value) -> _Parts:
    for term in filter(None, node.inputs):
        yield term, _totalled(node, d, term)


def _through_difference(node: ir.Node, d: ir.Value) -> _Parts:
    a, b = filter(None, node.inputs)
    yield a, _totalled(node, d, a)
    yield b, _totalled(node, _append(node, "Mul", d, _number(node, -1))[0], b)


def _through_product(node: ir.Node, d: ir.Value) -> _Parts:
    a, b = filter(None, node.inputs)
    for factor, other in ((a, b), (b, a)):
        if len(type_of(factor).shape) == 1 or type_of(factor) == type_of(d):  # others are fixed
            yield factor, _totalled(node, _append(node, "Mul", d, other)[0], factor)


def _through_sigmoid(node: ir.Node, d: ir.Value) -> _Parts:
    (x,), (y,) = filter(None, node.inputs), node.outputs
    (rest,) = _append(node, "Sub", _number(node, 1), y)
    yield x, _append(node, "Mul", _append(node, "Mul", d, y)[0], rest)[0]


_STANDARD_RULES = {
    "Add": _through_sum,
    "Sub": _through_difference,
    "Mul": _through_product,
    "Sigmoid": _through_sigmoid,
}


def _totalled(origin: ir.Node, d: ir.Value, operand: ir.Value) -> ir.Value:
    """Sum a gradient over all that a vector was repeated for: the tokens, and perhaps channels."""
    if (shape := type_of(operand).shape) == type_of(d).shape:
        return d
    require(shape in (type_of(d).shape[2:], (1,)), "operands that are alike, or a vector")
    assert origin.graph is not None
    (total,) = _append(origin, "ReduceSum", d, shared_integers(origin.graph, 0, 1), keepdims=0)
    if type_of(total).shape == shape:
        return total
    return _append(origin, "ReduceSum", total, shared_integers(origin.graph, 0))[0]


def _number(origin: ir.Node, number: int) -> ir.Value:
    assert origin.graph is not None
    return shared_constant(origin.graph, f"factor[{number}]", np.array(number, np.float32))


def _append(
    origin: ir.Node, op: Op | str, *inputs: ir.Value, **attributes: object
) -> Sequence[ir.Value]:
    """Add a node at the graph's end, in the same loop and block as `origin`."""
    node = make_node(op, *inputs, **attributes)
    node.metadata_props.update(origin.metadata_props)
    assert origin.graph is not None
    origin.graph.append(node)
    return node.outputs
