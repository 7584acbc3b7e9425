from itertools import pairwise

import numpy as np
import pytest
from small_decoder import as_weight

from lowering.errors import LoweringError
from lowering.quantizer.levels import nearest_codes, round_rotated
from lowering.weights.rotated import LEVELS, SPANS, RotatedLayout

every_width = pytest.mark.parametrize("bits", LEVELS)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rounded(values, bits, span=256, balance=None):
    if balance is None:
        balance = np.sign(normal(values.shape[1], seed=9))
    layout = RotatedLayout(bits, span)
    return round_rotated(as_weight(values), layout, as_weight(balance), "some.weight")


def share(result, values):
    return np.linalg.norm(np.float64(result) - values) / np.linalg.norm(np.float64(values))


@every_width
def test_each_value_gets_its_nearest_level(bits):
    levels = np.float32(LEVELS[bits])
    drawn = normal(5000, seed=bits) * levels[0]
    values = np.concatenate([drawn, levels, levels + 0.49, levels - 0.49, np.float32([1e9, -1e9])])
    gaps = np.abs(np.float64(values)[:, None] - levels)
    chosen = gaps[range(len(values)), nearest_codes(LEVELS[bits])(values.copy())]
    np.testing.assert_allclose(chosen, gaps.min(axis=1), rtol=0, atol=1e-4)


# The best 16 levels for a normal distribution lose 9.7% of it, and the best 32 lose 5%.
@pytest.mark.parametrize(("bits", "most"), [(4, 0.1), (5, 0.052), (6, 0.029), (8, 0.0075)])
@pytest.mark.parametrize("span", SPANS)
@pytest.mark.parametrize("size", [1e-20, 0.02, 1e20])
def test_normal_weights_of_any_size_lose_what_the_bits_allow(bits, most, span, size):
    values = size * normal(64, 2 * span, seed=span)
    assert share(rounded(values, bits, span).whole(), values) < most


@every_width
def test_long_tails_cost_no_more_than_normal_weights(bits):
    tailed = np.random.default_rng(0).standard_t(4, (128, 512)).astype(np.float32)
    errors = [share(rounded(values, bits).whole(), values) for values in (tailed, normal(128, 512))]
    assert errors[0] < 1.05 * errors[1]


@every_width
def test_a_columns_error_follows_its_balance(bits):
    balance = np.exp(3 * normal(256, seed=1))
    values = normal(400, 256) * balance
    errors = np.linalg.norm(rounded(values, bits, balance=balance).whole() - values, axis=0)
    assert (errors / balance).max() < 1.5 * (errors / balance).min()


@every_width
@pytest.mark.parametrize("span", [32, 192, 256])
def test_how_rows_are_sliced_decides_only_ties(bits, span):
    """NumPy's products may differ in their last bit with the number of rows."""
    rotation = rounded(normal(150, 9 * span), bits, span).rotation
    pieces = [rotation.rows(*extent) for extent in pairwise([0, 1, 2, 5, 44, 150])]
    whole = rotation.rows(0, 150)
    gaps = np.abs(np.concatenate([one.codes for one in pieces]).astype(int) - whole.codes)
    assert gaps.max() <= 1
    assert gaps.mean() < 1e-4
    np.testing.assert_array_equal(np.concatenate([one.scales for one in pieces]), whole.scales)


@every_width
def test_a_span_of_zeros_stays_zeros(bits):
    values = normal(4, 512)
    values[0], values[1, 256:] = 0, 0
    assert not rounded(values, bits).whole()[values == 0].any()


@every_width
def test_values_that_overflow_when_mixed_are_refused_by_name(bits):
    with pytest.raises(LoweringError, match=r"some\.weight has values too large"):
        rounded(3e38 * np.sign(normal(3, 256)), bits).whole()
