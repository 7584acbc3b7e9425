from itertools import pairwise

import gguf
import numpy as np
import pytest

from lowering.errors import LoweringError
from lowering.quantizer.rows import quantize
from lowering.weights.layouts import Layout
from lowering.weights.lazy import BFLOAT16, Weight

LAYOUTS = [Layout(4), Layout(8)]
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def quantized(values, layout, importance=None):
    if importance is None:
        importance = np.ones(values.shape[1], np.float32)
    weight = Weight(values.shape, values.dtype, lambda start, stop: values[start:stop])
    return quantize(weight, layout, lambda: importance, "some.weight")


def error(values, layout, importance=None):
    return quantized(values, layout, importance).whole() - values


def rms(values):
    return np.sqrt(np.square(values, dtype=np.float64).mean())


def rounding_error(values, layout):
    """The rms error of a grid that just covers each group: its step over the root of 12."""
    groups = values.reshape(-1, layout.group).astype(np.float64)
    return rms(np.abs(groups).max(axis=1) / (2 ** (layout.bits - 1) - 1)) / 12**0.5


@every_layout
@pytest.mark.parametrize("size", [0.02, 1, 3000])
def test_the_error_is_below_that_of_plain_rounding(layout, size):
    values = size * normal(64, 512)
    assert rms(error(values, layout)) < rounding_error(values, layout)


@pytest.mark.parametrize(("kind", "layout"), [("Q4_0", Layout(4)), ("Q8_0", Layout(8))])
def test_the_error_is_below_ggufs_in_the_same_bytes(kind, layout):
    values, kind = normal(128, 512), gguf.GGMLQuantizationType[kind]
    theirs = gguf.quantize(values, kind)
    assert quantized(values, layout).nbytes == theirs.nbytes
    assert rms(error(values, layout)) < 0.97 * rms(gguf.dequantize(theirs, kind) - values)


@every_layout
def test_the_parts_have_the_layouts_shapes_and_ranges(layout):
    rows = quantized(normal(7, 512).astype(BFLOAT16), layout).quantization.rows(2, 7)
    assert (rows.codes.shape, rows.codes.dtype) == ((5, 512), np.uint8)
    assert (rows.codes.min(), rows.codes.max()) == (0, 2**layout.bits - 1)
    assert rows.scales.shape == (5, 512 // layout.span, layout.terms)
    assert rows.scales.dtype == np.float16
    assert rows.multipliers is None


@every_layout
@pytest.mark.parametrize("spans", [1, 9])
def test_the_result_does_not_depend_on_how_rows_are_sliced(layout, spans):
    values = normal(150, spans * layout.span)
    weight = quantized(values, layout, np.exp(3 * normal(values.shape[1], seed=1)))
    cuts = [*range(40), 41, 44, 77, 150]
    pieces = [weight.rows(start, stop) for start, stop in pairwise(cuts)]
    np.testing.assert_array_equal(np.concatenate(pieces), weight.whole())


@every_layout
def test_zeros_stay_zeros_beside_other_groups(layout):
    values = normal(4, 256)
    values[0], values[1, 32:64] = 0, 0
    result = quantized(values, layout).whole()
    assert not result[values == 0].any()
    assert rms(result - values) < 0.1


@every_layout
@pytest.mark.parametrize("constant", [-3.0, 0.01])
def test_a_constant_group_keeps_its_value(layout, constant):
    values = np.full((2, 256), constant, np.float32)
    np.testing.assert_allclose(quantized(values, layout).whole(), values, rtol=4e-3)


@every_layout
@pytest.mark.parametrize("size", [1e-4, 1e-6, 1e-8, 1e-25, 1e-42])
def test_tiny_values_lose_no_more_than_the_smallest_float16(layout, size):
    values = size * normal(16, 256)
    assert rms(error(values, layout)) < rounding_error(values, layout) + min(2**-24, 2 * size)


@every_layout
@pytest.mark.parametrize("value", [3e9, -3e38])
def test_values_past_the_scales_range_are_refused_by_name(layout, value):
    values = normal(3, 256)
    values[1, 40] = value
    with pytest.raises(LoweringError, match=r"some\.weight has values too large"):
        quantized(values, layout).whole()


@every_layout
def test_importance_lowers_the_weighted_error(layout):
    values, importance = normal(200, 256), np.exp(2 * normal(256, seed=1))
    weighted, plain = (error(values, layout, given) for given in (importance, None))
    assert rms(weighted * importance**0.5) < rms(plain * importance**0.5)


@every_layout
@pytest.mark.parametrize("dominant", [[3], [3, 20]])
def test_dominant_channels_do_not_cut_off_a_quiet_channels_peak(layout, dominant):
    values, importance = normal(500, 256), np.ones((8, 32), np.float32)
    importance[:, dominant] = 1e6
    errors = np.abs(error(values, layout, importance.ravel())).reshape(-1, 32).max(axis=1)
    shares = errors / np.abs(values).reshape(-1, 32).max(axis=1)
    assert shares.max() < {4: 0.4, 8: 0.08}[layout.bits]
