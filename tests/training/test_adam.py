import numpy as np
import pytest

from lowering import LoweringError
from lowering.training.adam import Adam


@pytest.mark.parametrize("threads", [1, 3])
def test_updates_match_torch_whether_or_not_the_gradient_is_clipped(threads):
    import torch

    random = np.random.default_rng(0)
    weights = random.standard_normal(300_001, np.float32)
    gradient = np.empty_like(weights)
    adam = Adam(weights, gradient, threads)
    expected = torch.tensor(weights, dtype=torch.float64)
    reference = torch.optim.Adam([expected], lr=0.1)
    for norm in [1e-5, 30, 0.2, 0, 2]:
        gradient[:] = random.standard_normal(weights.size) * norm / weights.size**0.5
        expected.grad = torch.tensor(gradient, dtype=torch.float64)
        torch.nn.utils.clip_grad_norm_([expected], 1)
        reference.step()
        adam.update(0.1)
        np.testing.assert_allclose(weights, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(bad):
    weights, gradient = np.zeros(2, np.float32), np.array([0.5, bad], np.float32)
    adam = Adam(weights, gradient, 1)
    with pytest.raises(LoweringError, match="the weights are unchanged"):
        adam.update(0.1)
    gradient[:] = 0.3, -0.2
    adam.update(0.1)
    np.testing.assert_allclose(weights, [-0.1, 0.1], rtol=1e-6)  # a first step is the sign alone
