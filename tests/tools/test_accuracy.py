import numpy as np
import pytest
from models import DENSE

from lowering.ops.library import instruction_sets
from lowering.tools.benchmarks.accuracy import mean_kl, path_logits


def test_mean_kl_is_the_divergence_from_the_reference_averaged_over_positions():
    reference = np.log([[0.5, 0.5], [0.2, 0.8]])
    shifted = np.log([[0.9, 0.1], [0.2, 0.8]]) + 1000
    expected = (0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(0.5 / 0.1)) / 2
    assert mean_kl(reference, shifted) == pytest.approx(expected)


def test_prompts_and_steps_are_measured_on_each_instruction_set(exported):
    ids = np.random.default_rng(0).integers(97, size=100).tolist()
    paths = dict(path_logits(exported(DENSE, "cpu", "int8"), [ids], threads=1))
    sets = instruction_sets()
    assert list(paths) == [f"{name} {way}" for name in sets for way in ("prompt", "steps")]
    (first,), *others = paths.values()
    assert all(0 < mean_kl(first, logits) < 0.01 for (logits,) in others[:2])
