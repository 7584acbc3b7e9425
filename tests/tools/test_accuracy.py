import numpy as np
import pytest

from lowering.tools.benchmarks.accuracy import mean_kl


def test_mean_kl_is_the_divergence_from_the_reference_averaged_over_positions():
    reference = np.log([[0.5, 0.5], [0.2, 0.8]])
    shifted = np.log([[0.9, 0.1], [0.2, 0.8]]) + 1000
    expected = (0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(0.5 / 0.1)) / 2
    assert mean_kl(reference, shifted) == pytest.approx(expected)
