"""Making typed values and nodes, for the builder and the passes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.graph.types import inferred_types
from lowering.ops.record import DOMAIN, Op, Type
from lowering.weights.lazy import Weight, WeightTensor


def set_type(value: ir.Value, new: Type) -> None:
    value.type, value.shape = ir.TensorType(new.dtype), ir.Shape(new.shape)


def infer_types(node: ir.Node) -> None:
    """Give the node the outputs that its rule calls for."""
    types = inferred_types(node)
    node.resize_outputs(len(types))
    for output, inferred in zip(node.outputs, types, strict=True):
        set_type(output, inferred)


def make_node(op: Op | str, *inputs: ir.Value | None, **attributes: Any) -> ir.Node:
    """Make a typed node of one of our ops, or of the standard op with that name."""
    domain, name = (DOMAIN, op.name) if isinstance(op, Op) else ("", op)
    node = ir.node(name, inputs, attributes, domain=domain, num_outputs=0)
    infer_types(node)
    return node


def insert_before(
    place: ir.Node, op: Op | str, *inputs: ir.Value | None, **attributes: Any
) -> ir.Node:
    """Add a node in front of `place`, in the same loop and block."""
    node = make_node(op, *inputs, **attributes)
    node.metadata_props.update(place.metadata_props)
    place.prepend(node)
    return node


def insert_after(
    place: ir.Node, op: Op | str, *inputs: ir.Value | None, **attributes: Any
) -> ir.Node:
    node = insert_before(place, op, *inputs, **attributes)
    place.append(node)
    return node


def replace(old: ir.Node, op: Op | str, *inputs: ir.Value | None, **attributes: Any) -> ir.Node:
    """Put a node in the place of `old`. It may have more outputs."""
    node = insert_before(old, op, *inputs, **attributes)
    take_over(old, *node.outputs[: len(old.outputs)])
    return node


def take_over(old: ir.Node, *values: ir.Value) -> None:
    """Remove a node, and give the names and the readers of its outputs to `values`."""
    for output, value in zip(old.outputs, values, strict=True):
        output.replace_all_uses_with(value, replace_graph_outputs=True)
        value.name = output.name
    assert old.graph is not None
    old.graph.remove(old, safe=True)


def read_instead(values: Sequence[ir.Value], node: ir.Node) -> None:
    """Make every other reader of `values` read the node's first outputs in their place."""
    for old, new in zip(values, node.outputs, strict=False):
        for reader, index in old.uses():
            if reader is not node:
                reader.replace_input_with(index, new)


def add_input(graph: ir.Graph, name: str, input_type: Type) -> ir.Value:
    value = ir.Value(name=name)
    set_type(value, input_type)
    graph.inputs.append(value)
    return value


def add_optional_input(
    graph: ir.Graph, name: str, default: NDArray[Any], input_type: Type
) -> ir.Value:
    """Add an input that has this value when a caller leaves it out."""
    value = add_initializer(graph, name, ir.Tensor(default))
    set_type(value, input_type)
    graph.inputs.append(value)
    return value


def add_initializer(graph: ir.Graph, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    value = ir.Value(name=name)
    set_tensor(value, tensor)
    graph.register_initializer(value)
    return value


def shared_initializer(graph: ir.Graph, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    """Return the initializer with this name, and add it first if the graph has none."""
    return graph.initializers.get(name) or add_initializer(graph, name, tensor)


def shared_constant(graph: ir.Graph, name: str, values: NDArray[Any]) -> ir.Value:
    return shared_initializer(graph, name, ir.Tensor(values))


def shared_integers(graph: ir.Graph, *numbers: int) -> ir.Value:
    return shared_constant(graph, f"integers{list(numbers)}", np.array(numbers, np.int64))


def set_tensor(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    value.const_value = tensor
    set_type(value, Type(tensor.dtype, tuple(tensor.shape.numpy())))


def weight_of(value: ir.Value | None) -> Weight:
    assert value is not None
    assert isinstance(value.const_value, WeightTensor)
    return value.const_value.weight


def producer_of(value: ir.Value | None) -> ir.Node:
    producer = value.producer() if value else None
    assert producer is not None
    return producer


def nodes_of(graph: ir.Graph, *ops: Op) -> list[ir.Node]:
    names = {op.name for op in ops}
    return [node for node in graph if node.domain == DOMAIN and node.op_type in names]
