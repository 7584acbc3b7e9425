"""That the joined graph gives the right logits is tested with every other ort export."""

import collections
import dataclasses

import pytest
from models import DENSE, LOOPED

import lowering
from lowering.targets.pipeline import stages
from lowering.targets.records import TARGETS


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
