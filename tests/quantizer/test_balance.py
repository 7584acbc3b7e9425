import numpy as np
import pytest

from lowering.quantizer.balance import balance_of, channel_energies
from lowering.weights.rotated import rotate

seeded = pytest.mark.parametrize("seed", range(10))


def energies(seed):
    """Draw uneven mean squares for an input's channels and for a matrix's columns."""
    return np.exp(2 * np.random.default_rng(seed).standard_normal((2, 256), np.float32))


def squared_error(balance, channels, columns):
    return (channels * balance**2).sum() * (columns / balance**2).sum()


@seeded
def test_the_error_is_near_the_least_that_any_balance_gives(seed):
    channels, columns = energies(seed)
    least = np.sqrt(channels * columns).sum() ** 2
    assert squared_error(balance_of(channels, [columns]), channels, columns) < 1.15 * least
    assert squared_error(np.ones(256), channels, columns) > 3 * least


@seeded
def test_moving_a_factor_from_a_column_to_its_channel_changes_nothing_that_is_rounded(seed):
    channels, columns = energies(seed)
    factors = energies(seed + 100)[0]
    before = balance_of(channels, [columns])
    ratios = balance_of(channels * factors**2, [columns / factors**2]) * factors / before
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)


@seeded
def test_matrices_that_share_an_input_count_alike_whatever_their_size(seed):
    (channels, first), (second, _) = energies(seed), energies(seed + 100)
    louder = balance_of(channels, [first, 1e6 * second])
    np.testing.assert_allclose(louder, balance_of(channels, [second, first]), rtol=1e-5)


@seeded
def test_a_table_with_no_input_gets_columns_of_one_size(seed):
    columns = energies(seed)[0]
    sizes = np.sqrt(columns) / np.abs(balance_of(None, [columns]))
    np.testing.assert_allclose(sizes, sizes[0], rtol=1e-5)


@pytest.mark.parametrize("value", [0, 1e-44, 3e38, np.inf, np.nan])
@pytest.mark.parametrize("count", [1, 200, 256])
@pytest.mark.parametrize("sides", [[0], [1], [0, 1]], ids=["channels", "columns", "both"])
def test_any_energies_give_a_balance_that_can_be_divided_by(value, count, sides):
    given = energies(0)
    given[sides, :count] = value
    balance = balance_of(given[0], [given[1]])
    assert np.isfinite(balance).all()
    assert np.isfinite(1 / balance).all()


def test_columns_that_are_all_alike_are_not_mixed_into_one():
    ones = np.ones(256, np.float32)
    mixed = rotate(ones[None] / balance_of(ones, [ones]), 256)
    assert np.abs(mixed).max() < 4 * np.sqrt(np.square(mixed).mean())


@seeded
def test_a_loud_or_silent_token_counts_no_more_than_another(seed):
    x = np.random.default_rng(seed).standard_normal((20, 64), np.float32)
    uneven = np.concatenate([1000 * x[:1], x[1:], 0 * x[:1]])
    np.testing.assert_allclose(channel_energies(uneven), channel_energies(x), rtol=1e-5)
