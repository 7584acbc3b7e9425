"""The kernels and bodies on values that a careless version gets wrong."""

import kernel_host
import ml_dtypes
import numpy as np
import pytest
from one_op import one_op_session, run_op

from lowering.ops.cache.in_place import CACHED_ATTENTION
from lowering.ops.cpu.fused_products import PANEL_RESIDUAL, QUANTIZED_RESIDUAL, ROTATED_RESIDUAL
from lowering.ops.cpu.panels import PANEL_EMBEDDING, PANEL_LINEAR, to_panels
from lowering.ops.cpu.quantized_panels import (
    FROM_QUANTIZED_PANELS,
    QUANTIZED_LINEAR,
    layout_attributes,
    sample_rows,
    to_quantized_panels,
)
from lowering.ops.cpu.rotated_panels import ROTATED_LINEAR, to_rotated_panels
from lowering.ops.cpu.rotated_panels import sample_rows as rotated_rows
from lowering.ops.model.loop import GATED_RESIDUAL, LOOP_GATE
from lowering.ops.model.rowwise import SWIGLU
from lowering.ops.record import Case
from lowering.ops.samples import normal
from lowering.weights.layouts import Layout, Quantized
from lowering.weights.rotated import LEVELS, RotatedLayout, RotatedRows, rotate

pytestmark = pytest.mark.usefixtures("instruction_set")
either_way = pytest.mark.parametrize("kernels", [True, False])

EXTREMES = np.float32([-3e38, -1e30, -1e4, -104, -88, -30, -1e-40, 0, 30, 88, 104, 1e4, 3e38])


def sigmoid(x):
    return (1 + np.tanh(np.float64(x) / 2)) / 2


@either_way
def test_silu_is_finite_and_right_at_extremes(kernels):
    gate = EXTREMES[None, None]
    (got,) = run_op(SWIGLU, Case([gate, np.ones_like(gate)]), kernels)
    np.testing.assert_allclose(got, gate * sigmoid(gate), rtol=1e-6, atol=1e-5)


@either_way
def test_the_gate_is_finite_and_right_at_extremes(kernels):
    x, ones = EXTREMES[None, None], np.ones((len(EXTREMES), 1), np.float32)
    (got,) = run_op(LOOP_GATE, Case([x, ones, 0 * ones[:, 0]]), kernels)
    np.testing.assert_allclose(got, sigmoid(x), atol=1e-7)


@either_way
@pytest.mark.parametrize(("heads", "head_width"), [(6, 6), (1, 36)], ids=["query", "hidden-state"])
def test_the_loop_ops_gate_each_head_or_a_whole_token(kernels, heads, head_width):
    random = np.random.default_rng(0)
    x, a, b = normal(random, 3, 2, 5, heads, head_width)
    weight, bias = normal(random, heads, head_width), normal(random, heads)
    wanted = sigmoid(np.einsum("bthd,hd->bth", x, weight) + bias)
    (gate,) = run_op(LOOP_GATE, Case([x.reshape(2, 5, -1), weight, bias]), kernels)
    np.testing.assert_allclose(gate, wanted, atol=1e-6)
    (blend,) = run_op(
        GATED_RESIDUAL, Case([a.reshape(2, 5, -1), b.reshape(2, 5, -1), gate]), kernels
    )
    np.testing.assert_allclose(blend.reshape(a.shape), b + wanted[..., None] * (a - b), atol=1e-5)


def panel_product(x, weight):
    case = Case([x[None], to_panels(weight)], {"row_count": len(weight)})
    return run_op(PANEL_LINEAR, case, kernels=True)[0][0]


@pytest.mark.parametrize("factor", [1e-6, 1e-3, 1e-2, 30, 100, 300, 1e3, 1e6])
def test_a_channel_rescaled_between_inputs_and_16_bit_weights_spoils_no_other(factor):
    """The bound is the most that rounding x to bfloat16 changes a value by."""
    random = np.random.default_rng(0)
    x, weight = normal(random, 50, 300), normal(random, 70, 300) / 17
    x[:, 7] *= factor
    weight[:, 7] /= factor
    weight = weight.astype(ml_dtypes.bfloat16)
    wanted = x @ np.float64(weight).T
    errors = np.linalg.norm(panel_product(x, weight) - wanted, axis=1)
    assert (errors < 2**-8 * np.linalg.norm(wanted, axis=1)).all()


@pytest.mark.parametrize("scale", [1e-30, 1e-18, 1, 1e18, 1e30])
def test_integer_sums_never_overflow_at_any_scale(scale):
    """Equal rows make each sum of products as large as it can be."""
    weight = normal(np.random.default_rng(0), 32, 512).astype(ml_dtypes.bfloat16)
    weight[0], weight[1, 1:] = 1, 0
    x = np.float32(weight) * np.float32(scale)
    wanted = np.float64(x) @ np.float64(weight).T
    np.testing.assert_allclose(panel_product(x, weight) / scale, wanted / scale, atol=0.3)


def quantized_product(x, rows):
    attributes = {"row_count": len(rows.codes), **layout_attributes(rows.layout)}
    case = Case([x[None], to_quantized_panels(rows)], attributes)
    return run_op(QUANTIZED_LINEAR, case, kernels=True)[0][0]


def plain_rows(random, bits):
    codes = random.integers(1 << bits, size=(40, 64), dtype=np.uint8)
    return Quantized(Layout(bits), codes, np.full((40, 2, 1), 0.5**bits, np.float16))


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize("bits", [4, 8])
def test_channels_survive_beside_one_that_is_a_thousand_times_larger(bits, tokens):
    random = np.random.default_rng(0)
    rows, x = plain_rows(random, bits), normal(random, tokens, 64)
    rows.codes[:, 5] = 1 << bits - 1  # a weight of zero, so only the other channels count
    x[:, 5] = 1000
    wanted = x @ rows.dequantized().T
    assert np.linalg.norm(quantized_product(x, rows) - wanted) < 0.02 * np.linalg.norm(wanted)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("code", ["lowest", "highest"])
def test_byte_sums_never_saturate(bits, code):
    rows = plain_rows(np.random.default_rng(0), bits)
    rows.codes[:] = 0 if code == "lowest" else (1 << bits) - 1
    x = np.float32([[1] * 64, [-1] * 64, [0] * 64])
    np.testing.assert_allclose(quantized_product(x, rows), x @ rows.dequantized().T, rtol=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_rounding_activations_costs_no_more_than_half_a_step_each(seed):
    random = np.random.default_rng(seed)
    rows = sample_rows(random)
    x = normal(random, 9, rows.codes.shape[1])
    weight = rows.dequantized()
    half_steps = np.abs(x).reshape(9, -1, 32).max(axis=2).repeat(32, axis=1) / 254
    bound = half_steps @ np.abs(weight).T
    assert (np.abs(quantized_product(x, rows) - x @ weight.T) < bound + 1e-4).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_its_token_and_no_other(bad):
    random = np.random.default_rng(0)
    x = normal(random, 30, 64)
    x[4, 9] = bad
    weight = normal(random, 40, 64).astype(np.float16)
    for got in (panel_product(x, weight), quantized_product(x, plain_rows(random, 4))):
        assert np.isfinite(got).all(axis=1).tolist() == [token != 4 for token in range(30)]


@pytest.mark.parametrize("seed", range(15))
def test_the_body_unpacks_quantized_panels_exactly(seed):
    rows = sample_rows(np.random.default_rng(seed))
    attributes = {"row_count": len(rows.codes), **layout_attributes(rows.layout)}
    (got,) = run_op(FROM_QUANTIZED_PANELS, Case([to_quantized_panels(rows)], attributes), False)
    np.testing.assert_array_equal(got, rows.dequantized())


@pytest.mark.parametrize("token", [-1, 40])
def test_an_id_outside_the_vocabulary_is_an_error(token):
    case = Case([np.array([[token]]), to_panels(np.ones((40, 8), np.float32))], {"row_count": 40})
    with pytest.raises(Exception, match="token ids inside the vocabulary"):
        run_op(PANEL_EMBEDDING, case, kernels=True)


@either_way
def test_a_cache_too_small_for_the_context_is_an_error(kernels):
    x, cache = np.ones((1, 1, 8), np.float32), np.ones((1, 1, 4, 8), np.float32)
    case = Case([x, x, x, cache, cache, np.ones((1, 5), np.int64)], {"window": 0})
    with pytest.raises(Exception, match=r"room for the context|out of (data )?bounds"):
        run_op(CACHED_ATTENTION, case, kernels)


@pytest.mark.skipif(kernel_host.COMMAND != [], reason="binding needs onnxruntime itself")
@either_way
@pytest.mark.parametrize("seed", range(8))
def test_one_buffer_may_be_both_past_and_present(kernels, seed):
    case = CACHED_ATTENTION.sample(np.random.default_rng(seed))
    wanted = run_op(CACHED_ATTENTION, case, kernels)
    session = one_op_session(CACHED_ATTENTION, case, kernels)
    binding, inputs = session.io_binding(), [array.copy() for array in case.inputs]
    outputs = [np.empty_like(inputs[0]), *inputs[3:5]]
    for bind, prefix, arrays in (
        (binding.bind_input, "in", inputs),
        (binding.bind_output, "out", outputs),
    ):
        for index, array in enumerate(arrays):
            bind(f"{prefix}{index}", "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)
    for got, separate in zip(outputs, wanted, strict=True):
        np.testing.assert_array_equal(got, separate)


def rotated_product(x, rows):
    inputs = [x[None], to_rotated_panels(rows), np.ones(x.shape[1], np.float32)]
    case = Case(inputs, {"row_count": len(rows.codes), **vars(rows.layout)})
    return run_op(ROTATED_LINEAR, case, kernels=True)[0][0]


@pytest.mark.parametrize("tokens", [2, 30])
@pytest.mark.parametrize("bits", LEVELS)
def test_a_whole_span_of_the_largest_levels_and_inputs_does_not_saturate(bits, tokens):
    codes = np.uint8([[0], [(1 << bits) - 1]]).repeat(512, axis=1)
    rows = RotatedRows(RotatedLayout(bits, 256), codes, np.ones((2, 2), ml_dtypes.bfloat16))
    signs = np.float32([[1], [-1]] * (tokens // 2))
    got = rotated_product(rotate(signs.repeat(512, axis=1), 256), rows)
    np.testing.assert_allclose(got, 512 * signs * [LEVELS[bits][0], LEVELS[bits][-1]], rtol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_a_rotated_product_gives_a_token_the_same_bits_in_a_prompt_as_in_a_step(seed):
    random = np.random.default_rng(seed)
    rows = rotated_rows(random)
    x = normal(random, 600, rows.codes.shape[1])
    x[300, 0] = np.nan
    prompt = rotated_product(x, rows)
    assert np.isfinite(prompt).all(axis=1).tolist() == [token != 300 for token in range(600)]
    np.testing.assert_array_equal(rotated_product(x[-3:], rows), prompt[-3:])


@pytest.mark.parametrize(
    "op", [ROTATED_RESIDUAL, PANEL_RESIDUAL, QUANTIZED_RESIDUAL], ids=lambda op: op.name
)
def test_a_matrix_of_many_panels_gives_what_its_parts_do(op):
    """From 64 panels on, a task takes two of them."""
    x, panels, _, *rest = (case := op.sample(np.random.default_rng(1))).inputs
    x, tall = np.resize(x, (1, 40, x.shape[2])), np.resize(panels, (67, *panels.shape[1:]))
    residual = normal(np.random.default_rng(0), 1, 40, 67 * 32 - 5)

    def part(first, last):
        added = residual[..., 32 * first : 32 * last]
        attributes = {**case.attributes, "row_count": added.shape[2]}
        return run_op(op, Case([x, tall[first:last], added, *rest], attributes), kernels=True)[0]

    np.testing.assert_array_equal(part(0, 67), np.dstack([part(0, 30), part(30, 67)]))


@pytest.mark.parametrize("case", ["equal", "loud channel", "sharp"])
def test_a_long_prompt_s_attention_in_integers_survives(case):
    """Equal scores and values make the sums as large as they can be."""
    query, key, value = normal(np.random.default_rng(0), 3, 1, 400, 64)
    if case == "equal":
        query[:], value[:] = 0, np.sign(value[0, 0])
    elif case == "loud channel":
        key[..., 3], query[..., 3] = 3000 * key[..., 3], query[..., 3] / 3000
    else:
        query *= 10
    cache = np.zeros((1, 1, 400, 64), np.float16)
    call = Case([query, key, value, cache, cache, np.ones((1, 400), np.int64)], {"window": 0})
    got, wanted = (run_op(CACHED_ATTENTION, call, kernels)[0] for kernels in (True, False))
    np.testing.assert_allclose(got, wanted, atol=5e-3 if case == "sharp" else 1.5e-3)
