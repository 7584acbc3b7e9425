"""A target's list of passes must end in the ops that it declares."""

import dataclasses

import pytest
from models import LOOPED

import lowering
from lowering.ops.record import ShapeError
from lowering.targets import TARGETS
from lowering.targets.pipeline import finish, lower


def without(target, name):
    def passes(encoding):
        listed = target.passes(encoding)
        return [one for one in listed if getattr(one, "func", one).__name__ != name]

    return dataclasses.replace(target, passes=passes)


@pytest.mark.parametrize(
    ("target", "dropped", "left"),
    [
        ("cpu", "pack_panels", "Embedding, Linear"),
        ("ort", "use_contrib_ops", "Attention, CachedAttention, Linear"),
        ("cuda", "use_contrib_ops", "CachedAttention, Linear"),
        ("onnx", "add_growing_caches", "SplitHeads"),
    ],
)
def test_an_op_that_a_missing_pass_leaves_is_refused(target, dropped, left):
    with pytest.raises(ShapeError, match=f"legal ops, and not {left}$"):
        lower(lowering.build(LOOPED), without(TARGETS[target], dropped), "keep")


def test_a_domain_that_the_target_s_runtimes_lack_is_refused():
    model, target = lowering.build(LOOPED), TARGETS["ort"]
    lower(model, target, "keep")
    with pytest.raises(ShapeError, match=r"and not com\.microsoft"):
        finish(model, dataclasses.replace(target, foreign_domains=frozenset()))
