import numpy as np
import pytest

from lowering.weights.rotated import LEVELS, SPANS, rotate

RUNS = {256: 256, 192: 64, 128: 128, 64: 64, 32: 32}


@pytest.mark.parametrize("span", SPANS)
@pytest.mark.parametrize("seed", range(5))
def test_rotating_keeps_products_and_undoes_itself(span, seed):
    random = np.random.default_rng(seed)
    shape = 2, random.integers(1, 9), span * random.integers(1, 5)
    x, matrix = random.standard_normal(shape, np.float32)
    np.testing.assert_allclose(rotate(x, span) @ rotate(matrix, span).T, x @ matrix.T, atol=5e-4)
    np.testing.assert_allclose(rotate(rotate(x, span), span), x, atol=1e-5)


@pytest.mark.parametrize(("span", "run"), RUNS.items())
def test_a_column_is_spread_over_its_run_with_sylvesters_signs(span, run):
    signs = [[(-1) ** (row & column).bit_count() for column in range(run)] for row in range(run)]
    expected = np.kron(np.eye(2 * span // run), signs) / run**0.5
    np.testing.assert_allclose(rotate(np.eye(2 * span, dtype="f"), span), expected, atol=1e-7)


@pytest.mark.parametrize("bits", LEVELS)
def test_each_code_has_a_level_above_the_last_and_the_negative_side_is_longer(bits):
    levels = LEVELS[bits]
    assert len(levels) == 2**bits
    assert (np.diff(levels) > 0).all()
    assert levels[-1] < -levels[0] <= (128 if bits == 8 else 32)
