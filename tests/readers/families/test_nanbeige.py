"""Nanbeige against logits recorded from mlx-lm."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from models import DENSE
from readers.running import PARITY, largest_error
from readers.tiny import refusal

import lowering
from lowering.readers.families.nanbeige import NanbeigeSpec
from lowering.readers.loading import open_source
from lowering.targets import TARGETS
from lowering.tools.verify.verification import verify

SMALL = PARITY / "nanbeige-small"
CONFIG = json.loads((SMALL / "config.json").read_text())
RECORDED = dict(np.load(SMALL / "expected.npz"))
IDS = RECORDED["input_ids"][0]
CASES = {
    "logits": {},
    "logits_without_norm": {"skip_loop_final_norm": True},
    "logits_of_three_loops": {"loop_loss_weights": [0.2, 0.3]},
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {case: tmp_path_factory.mktemp("nanbeige") for case in CASES}
    for case, folder in folders.items():
        shutil.copy(SMALL / "model.safetensors", folder)
        (folder / "config.json").write_text(json.dumps(CONFIG | CASES[case]))
    return folders


@pytest.mark.parametrize("case", CASES)
def test_an_export_gives_the_logits_of_mlx_lm(checkpoints, opened, case):
    assert largest_error(opened(checkpoints[case]), RECORDED[case][0], IDS) < 1e-3


@pytest.mark.parametrize("target", TARGETS)
def test_verify_passes_an_int8_export(exported, target):
    assert verify(exported(SMALL, target, "int8"), SMALL, threads=1).faults == []


def test_verify_names_the_loop_that_lacks_its_norm(checkpoints, exported):
    report = verify(exported(checkpoints["logits_without_norm"], "cpu", "int8"), SMALL)
    assert report.faults[0].place == (1, 0)


def test_the_loops_share_their_weights_and_each_has_its_caches(checkpoints, exported):
    two, three = (exported(checkpoints[case]) for case in ("logits", "logits_of_three_loops"))
    assert (two / "model.onnx.data").read_bytes() == (three / "model.onnx.data").read_bytes()
    assert len(lowering.Session(three).interface.caches) == 3 * CONFIG["num_hidden_layers"]


def test_training_starts_from_the_recorded_loss_and_saves_a_nanbeige(tmp_path):
    logits = RECORDED["logits"][0, :-1].astype(np.float64)
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), IDS[1:]]
    trainer, batch = lowering.Trainer(SMALL, learning_rate=1e-2), ([IDS[:-1]], [IDS[1:]])
    assert trainer.step(*batch) == pytest.approx(losses.mean(), abs=1e-4)
    trainer.save(tmp_path / "tuned")
    assert lowering.Trainer(tmp_path / "tuned").step(*batch) < losses.mean() - 0.1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("enable_double_loop_split", True),
        ("loop_share_kv", True),
        ("enable_depth_attention", True),
        ("enable_hyper_connection", True),
        ("qk_layernorm", True),
        ("emb_neighbor_num", 2),
        ("num_loops", 0),
        ("loop_loss_weights", 0.5),
    ],
)
def test_what_we_do_not_compute_is_refused_by_its_key(config_file, key, value):
    assert f"{key} ({value})" in refusal(config_file(CONFIG, **{key: value}))


def test_a_flat_spec_can_name_the_family_and_is_refused_only_for_what_it_sets():
    spec = dataclasses.replace(DENSE, architecture="nanbeige", loop_count=2)
    wanted = NanbeigeSpec(**{k: v for k, v in vars(spec).items() if k != "loop_window"})
    assert open_source(spec)[1] == wanted
    with pytest.raises(lowering.LoweringError, match="loop_window is not a field"):
        open_source(dataclasses.replace(spec, loop_window=4))
