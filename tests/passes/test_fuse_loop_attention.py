import onnx_ir as ir
import pytest

from lowering.passes.fusions.fuse_loop_attention import fuse_loop_attention

LATER_LOOP = """
<ir_version: 11, opset_import: ["": 24, "ai.lowering": 1]>
block (float[b, t, 32] q, float[b, t, 32] other, float[b, t, 16] k, float[b, t, 16] v,
       float[b, 2, s, 8] ring_k, float[b, 2, s, 8] ring_v,
       float[b, 2, n, 8] first_k, float[b, 2, n, 8] first_v,
       int64[b, c] mask, float[4, 8] weight, float[4] bias)
    => (float[b, t, 32] y, float[b, 2, s, 8] new_k, float[b, 2, s, 8] new_v)
<int32[b] last> {
    last = ai.lowering.LastPlaces(mask)
    nearby, new_k, new_v = ai.lowering.CachedAttention<window = 7>(q, k, v, ring_k, ring_v, mask)
    everything = ai.lowering.Attention<window = 0>(q, first_k, first_v, mask)
    gate = ai.lowering.LoopGate(q, weight, bias)
    y = ai.lowering.GatedResidual(everything, nearby, gate)
}
"""


def fused(*change):
    assert not change or change[0] in LATER_LOOP
    model = ir.from_onnx_text(LATER_LOOP.replace(*change) if change else LATER_LOOP)
    model.graph.metadata_props["maximum_context"] = "99"
    fuse_loop_attention(model)
    return model.graph[-1]


def test_the_four_nodes_become_one_that_reads_lengths_in_place_of_the_mask():
    node = fused()
    assert (node.op_type, len(node.graph)) == ("LoopAttention", 2)
    inputs = "q k v ring_k ring_v last first_k first_v weight bias"
    assert " ".join(value.name for value in node.inputs) == inputs
    assert [value.name for value in node.outputs] == ["y", "new_k", "new_v"]
    assert node.attributes["window"].value == 7


def test_a_local_branch_without_a_window_gets_the_context_as_one():
    assert fused("window = 7", "window = 0").attributes["window"].value == 99


@pytest.mark.parametrize(
    "change",
    [
        ("(everything, nearby,", "(nearby, everything,"),
        ("LoopGate(q,", "LoopGate(other,"),
        ("<window = 0>(q,", "<window = 0>(other,"),
        ("Attention<window = 0>", "Attention<window = 9>"),
        ("float[b, 2, n, 8] first_k", "float[b, 1, n, 16] first_k"),
        ("float[4, 8] weight", "float[2, 16] weight"),
        ("=> (float[b, t, 32] y,", "=> (float[b, t, 32] y, float[b, t, 32] nearby,"),
    ],
)
def test_anything_else_is_left_alone(change):
    assert fused(*change).op_type == "GatedResidual"
