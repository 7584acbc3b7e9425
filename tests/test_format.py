"""Exports of each format version are kept, less their genai files, and must go on running."""

from pathlib import Path

import emulation
import pytest
from models import expected

import lowering
from lowering.tools.benchmarks.accuracy import mean_kl

FORMATS = Path(__file__).parent / "formats"
IDS, LOGITS = (rows[0] for rows in expected("loop-small"))


def logits_of(name, kernels):
    sequence = lowering.Session(FORMATS / name, kernels=kernels).sequence()
    return sequence.score(IDS[:40]), sequence.score(IDS[40:])


@pytest.mark.parametrize("kernels", [True, False])
def test_a_kept_export_gives_its_source_s_logits(kernels):
    prompt, steps = logits_of("1-bf16", kernels)
    assert mean_kl(LOGITS[:40], prompt) < 5e-4
    assert mean_kl(LOGITS[40:], steps) < 5e-4


def test_today_s_kernels_compute_what_a_kept_quantized_export_s_own_bodies_define():
    for defined, got in zip(logits_of("1-int4", False), logits_of("1-int4", True), strict=True):
        assert mean_kl(defined, got) < 2e-3


@pytest.mark.parametrize("opener", [lowering.Session, emulation.session])
def test_a_kept_cuda_export_gives_its_source_s_logits_on_its_bodies_and_today_s_kernels(opener):
    sequence = opener(FORMATS / "1-cuda-int8").sequence()
    assert mean_kl(LOGITS[:40], sequence.score(IDS[:40])) < 2e-3
    assert mean_kl(LOGITS[40:], sequence.score(IDS[40:])) < 2e-3
