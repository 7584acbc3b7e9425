import numpy as np
import pytest

from lowering.quantizer.feedback import Feedback

LEVELS = tuple(range(-8, 8))


def rounded(rows, moments, limit):
    scales = np.full((len(rows), 2), 0.5, np.float32)
    return 0.5 * (Feedback.of(moments).codes(rows, scales, scales * limit, LEVELS) - 8.0)


def problem(seed):
    """Weights, and inputs that mostly lie in a few directions."""
    random = np.random.default_rng(seed)
    width = 2 * random.integers(20, 50)
    x = random.normal(size=(500, 5)) @ random.normal(size=(5, width))
    x += 0.3 * random.normal(size=x.shape)
    return np.float32(random.uniform(-3, 3, (40, width))), np.float32(x)


@pytest.mark.parametrize("seed", range(8))
def test_feedback_lowers_the_product_s_error_and_keeps_within_its_limit(seed):
    rows, x = problem(seed)
    plain, fed = np.rint(2 * rows) / 2, rounded(rows, x.T @ x, limit=1)
    assert np.linalg.norm(x @ (fed - rows).T) < 0.5 * np.linalg.norm(x @ (plain - rows).T)
    assert np.abs(fed - rows).max() <= 0.75 + 1e-6


@pytest.mark.parametrize("case", ["no limit to use", "unrelated inputs", "no inputs"])
def test_with_nothing_to_feed_back_each_weight_gets_its_nearest_level(case):
    rows, x = problem(0)
    moments = {"unrelated inputs": np.diag(np.diag(x.T @ x)), "no inputs": 0 * x.T @ x}
    fed = rounded(rows, moments.get(case, x.T @ x), limit=case in moments)
    np.testing.assert_array_equal(fed, np.rint(2 * rows) / 2)
