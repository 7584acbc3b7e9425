"""Exports of each format version, kept less their genai files, still give loop-small's logits."""

from pathlib import Path

import pytest
from models import expected

import lowering
from lowering.tools.benchmarks.accuracy import mean_kl

FORMATS = Path(__file__).parent / "formats"


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(("name", "most"), [("1-bf16", 5e-4), ("1-int4", 0.1)])
def test_a_kept_export_runs(name, most, kernels):
    ids, logits = expected("loop-small")
    sequence = lowering.Session(FORMATS / name, kernels=kernels).sequence()
    assert mean_kl(logits[0, :40], sequence.score(ids[0, :40])) < most
    assert mean_kl(logits[0, 40:], sequence.score(ids[0, 40:])) < most
