import collections

import onnx_ir as ir
import pytest
from models import LOOPED

import lowering
from lowering.passes.checks.verify_graph import verify_graph
from lowering.passes.fusions.fuse_gated_residual import fuse_gated_residual
from lowering.passes.fusions.fuse_loop_gate import fuse_loop_gate

HEADER = '<ir_version: 11, opset_import: ["": 24]>'

GATE = """
gate (float[b, t, 16] x, float[4, 4] weight, float[4] bias) => (float[b, t, 4] y)
<int64[4] by_head = {0, 0, 4, 4}, int64[1] axes = {3}, float[b, t, 4, 4] heads> {
    heads = Reshape(x, by_head)
    products = Mul(heads, weight)
    dots = ReduceSum<keepdims = 0>(products, axes)
    biased = Add(dots, bias)
    y = Sigmoid(biased)
}
"""

BLEND = """
blend (float[b, t, 16] p, float[b, t, 16] q, float[b, t, 4] gate) => (float[b, t, 16] y)
<int64[4] by_head = {0, 0, 4, 4}, int64[4] column = {0, 0, 4, 1}, int64[3] flat = {0, 0, 16},
 float one = {1.0}, float[b, t, 4, 1] share> {
    share = Reshape(gate, column)
    rest = Sub(one, share)
    p_heads = Reshape(p, by_head)
    q_heads = Reshape(q, by_head)
    from_p = Mul(share, p_heads)
    from_q = Mul(rest, q_heads)
    mixed = Add(from_p, from_q)
    y = Reshape(mixed, flat)
}
"""


def after(fuse, text, *changes):
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    model = ir.from_onnx_text(HEADER + text)
    fuse(model)
    return [(node.op_type, *(value.name for value in node.inputs)) for node in model.graph]


@pytest.mark.parametrize(
    "changes", [[], [("heads, weight", "weight, heads"), ("dots, bias", "bias, dots")]]
)
def test_the_gate_is_found_with_its_operands_in_either_order(changes):
    assert after(fuse_loop_gate, GATE, *changes) == [("LoopGate", "x", "weight", "bias")]


@pytest.mark.parametrize(
    "change",
    [
        ("axes = {3}", "axes = {2}"),
        ("float[4, 4] weight", "float[4] weight"),
        ("float[4] bias", "float[1] bias"),
        ("keepdims = 0", "keepdims = 1"),
        ("Sigmoid", "Tanh"),
        ("float[b, t, 4] y", "float[b, t, 4] y, float[b, t, 4] dots"),
    ],
)
def test_arithmetic_that_is_not_the_gate_is_left(change):
    assert len(after(fuse_loop_gate, GATE, change)) == 5


@pytest.mark.parametrize(
    "changes", [[], [("from_p, from_q", "from_q, from_p"), ("share, p_heads", "p_heads, share")]]
)
def test_the_blend_is_found_with_its_operands_in_either_order(changes):
    assert after(fuse_gated_residual, BLEND, *changes) == [("GatedResidual", "p", "q", "gate")]


@pytest.mark.parametrize(
    "changes",
    [
        [("one = {1.0}", "one = {0.999999}")],
        [("Sub(one, share)", "Sub(share, one)")],
        [("{0, 0, 4, 1}", "{0, 0, 1, 4}"), ("float[b, t, 4, 1] share", "float[b, t, 1, 4] share")],
        [("{0, 0, 16}", "{0, -1, 8}"), ("float[b, t, 16] y", "float[b, u, 8] y")],
    ],
)
def test_arithmetic_that_is_not_the_blend_is_left(changes):
    assert len(after(fuse_gated_residual, BLEND, *changes)) == 8


def test_every_later_loop_is_fused_and_keeps_its_place():
    model = lowering.build(LOOPED)
    assert not any(node.op_type in ("LoopGate", "GatedResidual") for node in model.graph)
    fuse_loop_gate(model)
    fuse_gated_residual(model)
    verify_graph(model)
    places = collections.defaultdict(list)
    for node in model.graph:
        places[node.op_type].append(
            (node.metadata_props.get("loop"), node.metadata_props.get("block"))
        )
    assert places["LoopGate"] == places["GatedResidual"] == [("1", "0"), ("1", "1")]
    assert not places.keys() & {"Mul", "Sub", "Sigmoid", "Reshape", "ReduceSum"}
