"""Exports of each format version are kept, less their genai files, and must go on running."""

import shutil
import subprocess
import sys
from pathlib import Path

import emulation
import numpy as np
import pytest
from models import expected

import lowering
from lowering.exporting.genai import refresh_library
from lowering.storage.manifest import read_manifest
from lowering.tools.benchmarks.accuracy import mean_kl
from lowering.tools.verify.verification import verify
from lowering.tools.viewer.viewed_model import open_viewed_model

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


# Release 0.1.0 saved two trained checkpoints, exported them, and recorded its results.
RELEASED = FORMATS / "0.1.0"
RESULTS = dict(np.load(RELEASED / "results.npz"))
EXPORTS = sorted(path.parent.name for path in RELEASED.glob("*/lowering.json"))


def assert_as_released(folder, name):
    session, ids = lowering.Session(folder), RESULTS["ids"]
    sequence = session.sequence()
    logits = np.vstack([sequence.score(ids[:40]), *(sequence.score([i]) for i in ids[40:])])
    np.testing.assert_allclose(logits, RESULTS[name], atol=1e-4)
    reply = "".join(session.chat([{"role": "user", "content": "hi"}], 12))
    assert reply == RESULTS[f"{name}-reply"]


def test_every_target_has_a_released_export():
    assert {name.partition("-")[2] for name in EXPORTS} == {"cpu", "cuda", "ort", "onnx"}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_released_export_runs_verifies_and_is_drawn(name):
    assert_as_released(RELEASED / name, name)
    source = RELEASED / name.partition("-")[0]
    assert verify(RELEASED / name, source, tokens=20, threads=1).passed
    assert open_viewed_model(str(RELEASED / name)).steps[-1].nodes


@pytest.mark.parametrize("name", ["looped", "windowed"])
def test_a_released_checkpoint_exports_and_trains(name, tmp_path):
    assert_as_released(lowering.export(RELEASED / name, tmp_path / "out"), f"{name}-cpu")
    ids, logits = RESULTS["ids"], RESULTS[f"{name}-cpu"][:-1]
    wanted = np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), ids[1:]])
    loss = lowering.Trainer(RELEASED / name).step(ids[None, :-1], ids[None, 1:])
    assert loss == pytest.approx(wanted, rel=1e-5)


def test_a_released_export_can_be_refreshed_and_replaced(tmp_path):
    folder = shutil.copytree(RELEASED / "looped-cpu", tmp_path / "out")
    refresh_library(folder)
    assert_as_released(folder, "looped-cpu")
    lowering.export(RELEASED / "windowed", folder, force=True)
    assert_as_released(folder, "windowed-cpu")
    assert all(path.is_file() for path in folder.iterdir())


@pytest.mark.parametrize("name", EXPORTS)
def test_format_1_migrates_to_the_caches_that_today_s_graph_of_that_model_has(name, tmp_path):
    source, _, target = name.partition("-")
    migrated = read_manifest(RELEASED / name).interface
    today = read_manifest(lowering.export(RELEASED / source, tmp_path, target)).interface
    assert migrated.caches == today.caches
    assert migrated.exact_steps == (name == "looped-cpu")  # the other's heads are 10 wide


def test_running_an_export_needs_nothing_of_today_s_targets():
    script = (
        "import sys, lowering; lowering.Session(sys.argv[1]).generate('a');"
        "assert not any(name.startswith('lowering.targets') for name in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, RELEASED / "looped-cpu"], check=True)
