"""That the joined graph gives the right logits is tested with every other ort export."""

import collections
import dataclasses

import numpy as np
import pytest
from models import DENSE, LOOPED

import lowering
from lowering.graph.editing import insert_after, nodes_of, read_instead, shared_constant
from lowering.ops.model.rowwise import ROTARY
from lowering.targets import TARGETS
from lowering.targets.pipeline import lower, stages


def op_counts(spec, precision):
    model = lowering.build(spec)
    list(stages(model, TARGETS["ort"], precision))
    return collections.Counter(node.op_type for node in model.graph)


@pytest.mark.parametrize(
    ("spec", "precision", "joined", "products"),
    [
        (DENSE, "keep", 2, 2 * 5 + 1),
        (DENSE, "int8", 2, 2 * 5 + 1),
        (DENSE, "int4", 2, 2 * 7 + 1),  # the value has more bits than the other two
        (dataclasses.replace(DENSE, query_key_value_bias=True), "keep", 2, 2 * 7 + 1),
        (dataclasses.replace(DENSE, head_width=24), "keep", 0, 2 * 7 + 1),
        (dataclasses.replace(DENSE, maximum_context=1 << 24), "keep", 0, 2 * 7 + 1),
        (LOOPED, "keep", 2, 4 * 7 + 1),  # only in the first loop, and with no second copy
    ],
)
def test_inputs_are_joined_only_where_that_is_possible_and_free(spec, precision, joined, products):
    counts = op_counts(spec, precision)
    assert counts["RotaryGroupAttention"] == joined
    assert counts["ContribLinear"] + counts["NBitsLinear"] == products


@pytest.mark.parametrize("place", [0, 1], ids=["query", "key"])
def test_a_scale_between_the_rotation_and_attention_is_kept(place):
    model = lowering.build(DENSE)
    rotary = nodes_of(model.graph, ROTARY)[place]
    half = shared_constant(model.graph, "half", np.array(0.5, np.float32))
    read_instead(rotary.outputs, scale := insert_after(rotary, "Mul", *rotary.outputs, half))
    lower(model, TARGETS["ort"], "keep")
    assert [node.op_type for node in scale.successors()] == ["GroupAttention"]
    assert sum(node.op_type == "RotaryGroupAttention" for node in model.graph) == 1
