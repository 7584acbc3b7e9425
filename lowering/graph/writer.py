"""The bookkeeping of building a graph, so that the code that builds one reads like the maths."""

from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from lowering.graph.editing import (
    add_input,
    make_node,
    shared_constant,
    shared_integers,
)
from lowering.ops.record import IR_VERSION, OPSET_IMPORTS, Op, Type


class GraphWriter:
    def __init__(self, name: str) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports=dict(OPSET_IMPORTS), name=name)

    def node(self, op: Op | str, *inputs: ir.Value, **attributes: Any) -> ir.Node:
        node = make_node(op, *inputs, **attributes)
        self.graph.append(node)
        return node

    def __call__(self, op: Op | str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.node(op, *inputs, **attributes).outputs[0]

    def input(self, name: str, *shape: str) -> ir.Value:
        return add_input(self.graph, name, Type(ir.DataType.INT64, shape))

    def constant(self, name: str, values: NDArray[Any]) -> ir.Value:
        return shared_constant(self.graph, name, values)

    def integers(self, *numbers: int) -> ir.Value:
        return shared_integers(self.graph, *numbers)

    def finish(self, logits: ir.Value) -> ir.Model:
        logits.name = "logits"
        self.graph.outputs.append(logits)
        return ir.Model(self.graph, ir_version=IR_VERSION, producer_name="lowering")
