"""Each scheme's weights are exactly scale * (code - zero)."""

import ml_dtypes
import numpy as np
import pytest
from readers.quantized.writing import (
    BFLOAT16,
    CONFIG,
    DOWN,
    FP8,
    OUR_DOWN,
    Checkpoint,
    as_awq,
    as_compressed,
    as_floats,
    as_gptq,
    compressed,
    drawn,
    drawn_floats,
    gptq,
    words,
)
from readers.tiny import load

from lowering.weights.layouts import Layout

pytestmark = pytest.mark.filterwarnings("ignore:.*are dequantized")
SHAPE = 64, 256


def read_exactly(model, matrix, parts, scheme, module=DOWN, ours=OUR_DOWN):
    model.put(module, matrix, parts)
    weight = load(model.write(scheme))[1][ours]
    for start, stop in [(3, 13), (0, len(matrix.codes)), (17, 18)]:
        found = weight.rows(start, stop).astype(np.float32)
        np.testing.assert_array_equal(found, matrix.values()[start:stop])
    return weight.quantization.layout if weight.quantization else weight.dtype.name


@pytest.mark.parametrize(
    ("bits", "size", "symmetric", "stored_as"),
    [
        (4, 128, True, Layout(4)),
        (4, 128, False, Layout(4, 128, offsets=True)),
        (4, -1, False, Layout(4, 256, offsets=True)),
        (4, 192, False, Layout(4, 64, offsets=True)),
        (4, 32, False, Layout(5)),
        (4, 16, True, "float32"),
        (2, 64, False, Layout(4)),
        (3, 32, False, Layout(4)),
        (8, 32, True, Layout(8)),
        (8, 64, False, Layout(8, 64, offsets=True)),
        (8, 32, False, "float32"),
    ],
)
def test_gptq_keeps_its_codes_where_a_layout_is_exact(
    model, random, bits, size, symmetric, stored_as
):
    matrix = drawn(random, SHAPE, bits, size if size > 0 else 256, symmetric=symmetric)
    scheme = gptq(bits=bits, group_size=size, sym=symmetric, desc_act=size < 0)
    assert read_exactly(model, matrix, as_gptq(matrix), scheme) == stored_as


@pytest.mark.parametrize("key", ["checkpoint_format", "format"])
def test_gptq_v2_stores_zero_points_as_they_are(model, random, key):
    matrix = drawn(random, SHAPE)
    read_exactly(model, matrix, as_gptq(matrix, less=0), gptq(**{key: "gptq_v2"}))


@pytest.mark.parametrize(
    ("bits", "version", "offsets"),
    [
        (4, "7.7.0", [0x11111111]),
        (4, "7.10.0", None),
        (2, "2.2.0", [0x55555555]),
        (8, "2.2.0", [0x01010101]),
        (3, "6.0.3", [0x24924924, 0x92492492, 0x49249249] * 2),
        (3, "7.0.0", None),
    ],
)
def test_early_gptqmodel_borrows_between_zero_points(model, random, bits, version, offsets):
    matrix = drawn(random, SHAPE, bits)
    matrix.zeros[::5] = 0
    parts = as_gptq(matrix)
    if offsets:
        parts["qzeros"] = (words(matrix.zeros.T, bits) - np.array(offsets)).astype(np.int32)
    meta = {"quantizer": ["optimum:1.24.0", f"gptqmodel:{version}"]}
    read_exactly(model, matrix, parts, gptq(bits=bits, meta=meta))


@pytest.mark.parametrize(("permuted", "stored_as"), [(True, "float32"), (False, Layout(4))])
def test_desc_act_is_dequantized_only_if_it_permutes(model, random, permuted, stored_as):
    matrix = drawn(random, SHAPE, symmetric=True, permuted=permuted)
    assert read_exactly(model, matrix, as_gptq(matrix), gptq(desc_act=True)) == stored_as


def test_an_early_gptq_has_no_g_idx_and_a_bias_of_zeros(model, random):
    matrix = drawn(random, SHAPE)
    parts = as_gptq(matrix) | {"bias": np.zeros(64, np.float16)}
    del parts["g_idx"]
    read_exactly(model, matrix, parts, gptq())


def test_a_bias_that_the_model_has_is_kept(tmp_path, random):
    model, matrix = Checkpoint(tmp_path, CONFIG | {"mlp_bias": True}), drawn(random, SHAPE)
    read_exactly(model, matrix, as_gptq(matrix), gptq())
    bias = load(tmp_path)[1]["blocks.0.feed_forward.down.bias"]
    np.testing.assert_array_equal(bias.whole(), model.plain[f"{DOWN}.bias"])


def test_the_head_may_be_quantized(model, random):
    matrix, names = drawn(random, (32, 64)), ("lm_head", "language_model_head.weight")
    assert read_exactly(model, matrix, as_gptq(matrix), gptq(lm_head=True), *names).bits == 4


def test_the_first_dynamic_rule_that_matches_applies(model, random):
    matrix = drawn(random, SHAPE, 8, 128)
    rules = {
        "-:.*q_proj": False,
        "down_proj": {"bits": 3},
        r"+:.*\.0\..*down": {"bits": 8, "group_size": 128},
        ".*": {"bits": 2},
    }
    read_exactly(model, matrix, as_gptq(matrix), gptq(dynamic=rules))


@pytest.mark.parametrize(("size", "stored_as"), [(128, Layout(4, 128, True)), (32, Layout(5))])
def test_awq_keeps_its_codes(model, random, size, stored_as):
    matrix = drawn(random, SHAPE, size=size)
    scheme = {"quant_method": "awq", "group_size": size, "version": "GEMM", "zero_point": True}
    assert read_exactly(model, matrix, as_awq(matrix), scheme) == stored_as


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("bits", "height", "size", "settings"),
    [
        (8, 64, 256, {"strategy": "tensor"}),
        (8, 1, 256, {"strategy": "channel"}),
        (4, 1, 128, {"strategy": "group", "group_size": 128, "actorder": "weight"}),
        (6, 1, 64, {"group_size": 64}),
        (4, 24, 192, {"strategy": "block", "block_structure": [24, 192]}),
    ],
)
def test_compressed_integers_keep_their_codes(
    model, random, packed, symmetric, bits, height, size, settings
):
    matrix = drawn(random, SHAPE, bits, size, height, symmetric, scales=BFLOAT16)
    form = "pack-quantized" if packed else "int-quantized"
    scheme = compressed(form, num_bits=bits, symmetric=symmetric, **settings)
    assert read_exactly(model, matrix, as_compressed(matrix, packed), scheme).bits == bits


@pytest.mark.parametrize(("scales", "smallest"), [(BFLOAT16, 129 * 2.0**-25), (np.float32, 0.01)])
def test_scales_that_float16_would_round_are_dequantized(model, random, scales, smallest):
    matrix = drawn(random, SHAPE, scales=BFLOAT16)
    matrix.scales = matrix.scales.astype(scales)
    matrix.scales[-1, -1] = smallest
    scheme = compressed(num_bits=4, group_size=64, symmetric=False)
    assert read_exactly(model, matrix, as_compressed(matrix), scheme) == "float32"


def test_actorder_permutes_groups(model, random):
    matrix = drawn(random, SHAPE, symmetric=True, permuted=True)
    scheme = compressed(num_bits=4, group_size=64, actorder="group")
    read_exactly(model, matrix, as_compressed(matrix), scheme)


def test_terms_that_say_nothing_or_round_only_activations_are_ignored(model, random):
    matrix = drawn(random, SHAPE, symmetric=True)
    parts = as_compressed(matrix) | {
        "weight_g_idx": np.full(256, -1, np.int32),
        "weight_zero_point": np.zeros((64, 4), np.int8),
        "input_scale": np.ones(1, np.float16),
        "input_zero_point": np.ones(1, np.int8),
    }
    model.tensors["model.layers.0.self_attn.k_scale"] = np.ones((), np.float32)
    read_exactly(model, matrix, parts, compressed(num_bits=4, group_size=64))


@pytest.mark.parametrize("targets", [["Linear", "re:.*down"], ["Linear", "re:.*down", DOWN]])
def test_a_name_goes_before_a_pattern_and_that_before_a_class(model, random, targets):
    matrix, scheme = drawn(random, SHAPE, symmetric=True), compressed("mixed-precision")
    scheme["config_groups"] = {
        target: {"targets": [target], "weights": {"num_bits": 8, "group_size": 64}}
        for target in targets
    }
    scheme["config_groups"][targets[-1]]["weights"]["num_bits"] = 4
    read_exactly(model, matrix, as_compressed(matrix), scheme)


@pytest.mark.parametrize(
    ("block", "scale", "scheme"),
    [
        (SHAPE, "weight_scale", {"quant_method": "fp8", "activation_scheme": "static"}),
        (SHAPE, "weight_scale_inv", {"quant_method": "fp8", "weight_block_size": None}),
        ((128, 128), "weight_scale_inv", {"quant_method": "fp8"}),
        ((24, 96), "weight_scale_inv", {"quant_method": "fp8", "weight_block_size": [24, 96]}),
        ((1, 256), "weight_scale", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
        ((1, 256), "weight_scale", compressed("float-quantized", type="float", strategy="channel")),
        (SHAPE, "weight_scale", compressed("naive-quantized", type="float")),
    ],
)
def test_fp8_is_dequantized(model, random, block, scale, scheme):
    matrix = drawn_floats(random, SHAPE, *block)
    assert read_exactly(model, matrix, as_floats(matrix, scale), scheme) == "float32"


@pytest.mark.parametrize(
    ("scale", "codes", "stored_as"),
    [
        (np.array(2.0**-30, ml_dtypes.float8_e8m0fnu), FP8, "bfloat16"),
        (np.array(2.0**-30, np.float32), ml_dtypes.float8_e5m2, "bfloat16"),
        (np.array(127 / 1024, BFLOAT16), FP8, "float16"),
        (np.array(255 / 1024, BFLOAT16), FP8, "float32"),
    ],
)
def test_the_narrowest_exact_type_is_chosen(model, random, scale, codes, stored_as):
    matrix = drawn_floats(random, SHAPE, *SHAPE)
    matrix.scales, matrix.codes = scale.reshape(1, 1), matrix.codes.astype(codes)
    assert read_exactly(model, matrix, as_floats(matrix), {"quant_method": "fp8"}) == stored_as


def test_dequantizing_warns_of_the_new_size(model, random):
    matrix = drawn_floats(random, SHAPE, *SHAPE)
    model.put(DOWN, matrix, as_floats(matrix))
    with pytest.warns(UserWarning, match=r"1 of its fp8 .* from 16\.4 kB to 65\.5 kB as float32"):
        load(model.write({"quant_method": "fp8"}))


@pytest.mark.parametrize("seed", range(30))
def test_any_integers_are_read_exactly(tmp_path, seed):
    random = np.random.default_rng(seed)
    bits, size = int(random.integers(2, 9)), int(random.choice([16, 32, 48, 64, 96, 128, 256]))
    width, symmetric = 32 * int(random.integers(1, 17)), bool(random.integers(2))
    model = Checkpoint(tmp_path, CONFIG | {"intermediate_size": width})
    scales = [np.float16, BFLOAT16][seed % 2]
    matrix = drawn(random, (64, width), bits, size, 1, symmetric, seed % 5 == 0, scales)
    matrix.scales[::3] = -matrix.scales[::3]
    scheme = compressed(num_bits=bits, group_size=size, symmetric=symmetric)
    read_exactly(model, matrix, as_compressed(matrix), scheme)
