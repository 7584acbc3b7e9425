"""The bookkeeping of building a graph, so that the builder can read like the model."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from lowering.graph.editing import (
    add_input,
    make_node,
    shared_constant,
    shared_initializer,
    shared_integers,
)
from lowering.ops.record import IR_VERSION, OPSET_IMPORTS, Op, Type
from lowering.weights.lazy import Weight, WeightTensor


class GraphWriter:
    def __init__(self, name: str, weights: Mapping[str, Weight]) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports=dict(OPSET_IMPORTS), name=name)
        self.weights = weights
        self.place: dict[str, str] = {}
        """The loop and block being written. Every node records them."""

    def node(self, op: Op | str, *inputs: ir.Value, **attributes: Any) -> ir.Node:
        node = make_node(op, *inputs, **attributes)
        node.metadata_props.update(self.place)
        self.graph.append(node)
        return node

    def __call__(self, op: Op | str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.node(op, *inputs, **attributes).outputs[0]

    def input(self, name: str, *shape: str) -> ir.Value:
        return add_input(self.graph, name, Type(ir.DataType.INT64, shape))

    def matrix(self, name: str) -> ir.Value:
        """A weight in its stored type."""
        return shared_initializer(self.graph, name, WeightTensor(self.weights[name]))

    def floats(self, name: str) -> ir.Value:
        """A scale, bias or gate. They are small, so they are always float32."""
        return shared_initializer(self.graph, name, WeightTensor(self.weights[name].widened()))

    def constant(self, name: str, values: NDArray[Any]) -> ir.Value:
        return shared_constant(self.graph, name, values)

    def integers(self, *numbers: int) -> ir.Value:
        return shared_integers(self.graph, *numbers)

    def finish(self, logits: ir.Value) -> ir.Model:
        logits.name = "logits"
        self.graph.outputs.append(logits)
        return ir.Model(self.graph, ir_version=IR_VERSION, producer_name="lowering")
