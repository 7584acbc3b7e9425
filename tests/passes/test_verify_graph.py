import onnx_ir as ir
import pytest
from models import LOOPED

import lowering
from lowering.ops.record import ShapeError
from lowering.passes.checks.verify_graph import verify_graph


@pytest.fixture
def model():
    built = lowering.build(LOOPED)
    verify_graph(built)
    return built


def first(model, op_type):
    return next(node for node in model.graph if node.op_type == op_type)


def test_an_input_of_the_wrong_shape_is_caught(model):
    wrong = model.graph.initializers["blocks.0.feed_forward.down.weight"]
    first(model, "Linear").replace_input_with(1, wrong)
    with pytest.raises(ShapeError, match=r"Linear .* expected weight is .* \[64, 96\]"):
        verify_graph(model)


def test_two_named_sizes_are_told_apart(model):
    first(model, "Add").outputs[0].shape = ir.Shape(["batch", "columns", 64])
    with pytest.raises(ShapeError, match=r"declared as .*columns.* but gives .*tokens"):
        verify_graph(model)


def test_a_node_out_of_order_is_caught(model):
    model.graph.append(first(model, "Embedding"))
    with pytest.raises(ShapeError, match="before it is made"):
        verify_graph(model)
