import math
import random
from dataclasses import fields

import numpy as np
import pytest

from lowering.errors import Fault, LoweringError
from lowering.model.spec import Spec
from lowering.passes.checks.validate_sizes import LIMITS
from lowering.readers.source import Config, Tensors
from lowering.readers.validation import validated_spec, validated_weights
from lowering.weights.lazy import BFLOAT16, FLOAT16, FLOAT32, Weight

SIZES = {
    "vocabulary_size": 20,
    "maximum_context": 64,
    "model_width": 24,
    "query_head_count": 4,
    "key_value_head_count": 2,
    "block_count": 2,
    "feed_forward_width": 10,
}
SPEC = Spec(**SIZES)


def faults(policy="exact", **changes):
    try:
        validated_spec(Config("spec.json", SIZES | changes), policy)
    except LoweringError as error:
        return str(error)
    return ""


def test_all_faults_are_reported_at_once_in_the_users_names():
    values = SIZES | {"key_value_head_count": 3, "rope_theta": 0, "sliding_window": -1}
    del values["block_count"]
    names = {"query_head_count": "heads", "key_value_head_count": "groups", "block_count": "depth"}
    with pytest.raises(LoweringError) as refused:
        validated_spec(Config("my.json", values, names, faults=(Fault("the reader objects"),)))
    assert sorted(str(refused.value).splitlines()) == [
        "my.json: depth is missing",
        "my.json: heads (4) is not a multiple of groups (3)",
        "my.json: rope_theta (0.0) is not a finite, positive float32 number",
        "my.json: sliding_window (-1) is not positive",
        "my.json: the reader objects",
    ]


@pytest.mark.parametrize("field", LIMITS)
@pytest.mark.parametrize("size", [0, -4, 2.5, math.nan, math.inf, True, "many", [4]])
def test_a_bad_size_is_one_fault_that_names_it(field, size):
    (fault,) = faults(**{field: size}).splitlines()
    assert fault.startswith(f"spec.json: {field} ({size!r})")


@pytest.mark.parametrize(("field", "limit"), LIMITS.items())
def test_a_size_may_reach_its_limit_but_not_pass_it(field, limit):
    narrow_heads = {"query_head_count": 64} if field == "model_width" else {}
    assert "limit" not in faults(**{field: limit}, **narrow_heads)
    assert f"{field} ({limit + 1}) is over the limit of {limit}" in faults(**{field: limit + 1})


def test_a_derived_head_width_has_the_limit_of_a_given_one():
    assert "over the head width's limit of 4096" in faults(model_width=1 << 17)


def test_sizes_that_are_each_allowed_may_be_too_large_together():
    assert faults(vocabulary_size=1 << 22, model_width=1 << 14, query_head_count=128) == (
        f"spec.json: vocabulary_size (4194304) x model_width (16384) is over the limit of {1 << 35}"
    )


def test_a_whole_number_may_be_spelled_as_a_float():
    width = validated_spec(Config("spec.json", SIZES | {"model_width": 24.0})).model_width
    assert (width, type(width)) == (24, int)


@pytest.mark.parametrize("flag", ["false", 0, None])
def test_a_flag_is_only_true_or_false(flag):
    assert f"tied_embeddings ({flag!r})" in faults(tied_embeddings=flag)


@pytest.mark.parametrize("field", ["rms_norm_epsilon", "rope_theta"])
@pytest.mark.parametrize("number", [0.0, -1.0, math.nan, math.inf, 1e-60, 1e60])
def test_epsilon_and_theta_are_positive_in_float32(field, number):
    assert f"{field} ({number}) is not a finite, positive" in faults(**{field: number})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_width": 26}, "model_width (26) is not a multiple of query_head_count (4)"),
        ({"model_width": 20}, "odd head width (5)"),
        ({"head_width": 7}, "head_width (7) is odd"),
        ({"loop_count": 2}, "loop_count (2) needs a loop_window"),
        ({"loop_count": 2, "loop_window": 4, "sliding_window": 4}, "no defined meaning"),
        ({"windowed_blocks": [0]}, "windowed_blocks needs a sliding_window"),
        ({"windowed_blocks": [2], "sliding_window": 4}, "names a block outside block_count (2)"),
    ],
)
def test_fields_that_do_not_fit_together_are_refused(changes, reason):
    assert reason in faults(**changes)


def test_a_given_head_width_frees_the_width_from_dividing():
    assert faults(model_width=26, head_width=10) == ""


@pytest.mark.parametrize(
    ("changes", "rejected"),
    [
        ({"sliding_window": 63}, True),
        ({"sliding_window": 64}, False),
        ({"sliding_window": 4, "windowed_blocks": []}, False),
        ({"loop_window": 4, "loop_count": 2}, True),
        ({"loop_window": 4, "loop_count": 1}, False),
    ],
)
def test_the_reject_policy_refuses_only_windows_that_hide_tokens(changes, rejected):
    assert faults("exact", **changes) == ""
    assert ("window policy 'reject' refuses" in faults("reject", **changes)) == rejected


def test_random_sizes_are_accepted_exactly_when_they_make_a_model():
    draw, verdicts = random.Random(0), set()
    for _ in range(2000):
        width, heads, groups = draw.randint(-1, 32), draw.randint(-1, 6), draw.randint(-1, 3)
        head_width = draw.choice([None, draw.randint(-1, 8)])
        sound = min(width, heads, groups) > 0 and heads % groups == 0
        if sound:
            per_head = width / heads if head_width is None else head_width
            sound = per_head > 0 and per_head % 2 == 0
        sizes = {"model_width": width, "query_head_count": heads, "key_value_head_count": groups}
        assert (faults(**sizes, head_width=head_width) == "") == sound, (sizes, head_width)
        verdicts.add(sound)
    assert verdicts == {True, False}


def test_random_junk_is_refused_or_makes_a_usable_spec():
    draw = random.Random(1)
    junk = [None, True, -1, 0, 2, 0.5, math.nan, 10**400, "", "x", [], [None], [1], {"kind": []}]
    for _ in range(2000):
        changes = {field.name: draw.choice(junk) for field in draw.sample(fields(Spec), 2)}
        if not faults(**changes):
            shapes = validated_spec(Config("", SIZES | changes)).decoder().weight_shapes()
            assert all(type(n) is int and n > 0 for shape in shapes.values() for n in shape)


def stored(arrays):
    """As a file whose names are the Spec's in capitals."""
    weights = {
        name.upper(): Weight(array.shape, array.dtype, lambda a, b, array=array: array[a:b])
        for name, array in arrays.items()
    }
    return Tensors("weights", weights, str.upper)


def ones(dtype=FLOAT32):
    return {name: np.ones(shape, dtype) for name, shape in SPEC.decoder().weight_shapes().items()}


def test_tensors_are_accounted_for_in_both_directions():
    arrays = ones() | {"extra": np.ones(1), "blocks.1.feed_forward.up.weight": np.ones((24, 10))}
    del arrays["final_norm.scale"]
    with pytest.raises(LoweringError) as refused:
        validated_weights(SPEC, stored(arrays))
    assert sorted(str(refused.value).splitlines()) == [
        "weights: tensor BLOCKS.1.FEED_FORWARD.UP.WEIGHT has shape [24, 10], expected [10, 24]",
        "weights: tensor EXTRA is not part of the model that the config describes",
        "weights: tensor FINAL_NORM.SCALE is missing",
    ]


def test_a_flood_of_faults_is_cut_short():
    with pytest.raises(LoweringError, match=r"and 863 more faults$"):
        validated_weights(Spec(**SIZES | {"block_count": 100}), stored({}))


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity_are_refused_by_tensor_name_when_read(dtype, value):
    arrays = ones(dtype)
    embedding = arrays["token_embedding.weight"]
    embedding[0, :2], embedding[19, 23] = (65504, -65504), value
    weight = validated_weights(SPEC, stored(arrays))["token_embedding.weight"]
    np.testing.assert_array_equal(weight.rows(0, 19), embedding[:19])
    with pytest.raises(LoweringError, match=r"TOKEN_EMBEDDING\.WEIGHT holds NaN or infinity"):
        weight.whole()
