import dataclasses
import errno
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from models import DENSE, LOOPED, PARITY, WINDOWED, drawn, expected, save_checkpoint
from onnx.reference import ReferenceEvaluator

import lowering
from lowering import LoweringError
from lowering.tools.benchmarks.accuracy import TEXT, mean_kl, reference_logits

LOOP_SMALL, RIFTCO = PARITY / "loop-small", PARITY / "riftco-small"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_seed_gives_the_same_model_on_every_target(opened, exported, tmp_path):
    ids = [range(30)]
    wanted = lowering.Session(exported(LOOPED)).logits(ids)
    np.testing.assert_allclose(opened(LOOPED).logits(ids), wanted, atol=1e-4)
    other = lowering.Session(lowering.export(LOOPED, tmp_path, random_weights=1)).logits(ids)
    assert np.abs(other - wanted).max() > 1


@pytest.mark.parametrize("source", [DENSE, LOOP_SMALL / "config.json"])
def test_a_source_without_weights_needs_a_seed(tmp_path, source):
    with pytest.raises(LoweringError, match="has no weights"):
        lowering.export(source, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_building_a_faulty_spec_lists_every_fault():
    spec = dataclasses.replace(DENSE, key_value_head_count=3, rope_theta=float("nan"))
    with pytest.raises(LoweringError, match=r"(?s)rope_theta.*key_value_head_count \(3\)"):
        lowering.build(spec)


@pytest.mark.parametrize("option", ["target", "precision", "window_policy"])
def test_an_unknown_option_is_refused(tmp_path, option):
    with pytest.raises(LoweringError, match="'other' is not one of"):
        lowering.export(RIFTCO, tmp_path, **{option: "other"})


def test_the_reject_policy_refuses_only_a_window_shorter_than_the_context(tmp_path):
    with pytest.raises(LoweringError, match=r"sliding_window \(5\) is shorter"):
        lowering.export(WINDOWED, tmp_path, window_policy="reject", random_weights=0)
    covering = dataclasses.replace(WINDOWED, sliding_window=2048)
    model = lowering.build(covering, window_policy="reject")
    assert {n.attributes["window"].value for n in model.graph if n.op_type == "Attention"} == {0}


@pytest.mark.parametrize(
    ("precision", "most"), [("fp16", 1e-5), ("bf16", 5e-4), ("int8", 2e-3), ("int4", 0.2)]
)
def test_every_precision_runs_on_every_target(opened, precision, most):
    if precision == "bf16" and opened(LOOP_SMALL).interface.provider == "cuda":
        pytest.skip("it computes in bfloat16 too: see tests/cuda")
    ids, logits = expected("loop-small")
    assert 1e-9 < mean_kl(logits, opened(LOOP_SMALL, precision).logits(ids)) < most


def test_a_weight_too_large_for_the_precision_is_refused_by_name(tmp_path):
    weights = drawn(DENSE)
    weights["blocks.1.attention.key.weight"][5, 5] = 1e5
    checkpoint = save_checkpoint(tmp_path / "in", DENSE, weights)
    with pytest.raises(LoweringError, match=r"blocks\.1\.attention\.key\.weight .* fp16"):
        lowering.export(checkpoint, tmp_path / "out", precision="fp16")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_the_ort_target_refuses_a_head_width_that_it_cannot_run(tmp_path):
    with pytest.raises(LoweringError, match=r"head width \(10\).*'cpu'"):
        lowering.export(
            dataclasses.replace(DENSE, head_width=10), tmp_path, "ort", random_weights=0
        )


def test_loops_and_a_tied_head_share_one_copy_of_each_weight(exported):
    spec = dataclasses.replace(LOOPED, tied_embeddings=True, loop_count=3)
    graph = onnx.load(exported(spec) / "model.onnx", load_external_data=False).graph
    weights = [tensor.name for tensor in graph.initializer if "." in tensor.name]
    assert sorted(weights) == sorted(spec.decoder().weight_shapes())


@pytest.mark.parametrize("precision", ["keep", "int4"])
def test_the_onnx_target_has_only_standard_ops_and_passes_the_full_checker(exported, precision):
    path = exported(LOOP_SMALL, "onnx", precision) / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert {node.domain for node in model.graph.node} == {""}
    assert not model.functions
    assert "CastLike" not in {node.op_type for node in model.graph.node}


def test_the_onnx_target_matches_in_a_second_runtime(exported):
    evaluator = ReferenceEvaluator(onnx.load(exported(LOOP_SMALL, "onnx") / "model.onnx"))
    ids, logits = expected("loop-small")
    caches = [np.zeros((2, 2, 0, 16), np.float32)] * 12
    for start, end in ((0, 20), (20, 21), (21, 30)):
        positions = np.tile(np.arange(start, end), (2, 1))
        inputs = [ids[:, start:end], np.ones((2, end), np.int64), positions, *caches]
        got, *caches = evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))
        np.testing.assert_allclose(got, logits[:, start:end], atol=1e-3)


def test_an_earlier_export_is_replaced_only_with_force_and_other_files_stay(talker, tmp_path):
    out = lowering.export(talker(), tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    with pytest.raises(LoweringError, match="--force"):
        lowering.export(RIFTCO, out)
    assert contents(out) == before

    lowering.export(RIFTCO, out, "onnx", force=True)
    fresh = lowering.export(RIFTCO, tmp_path / "fresh", "onnx")
    assert contents(out) == contents(fresh) | {"notes.txt": b"mine"}
    assert all(path.is_file() for path in out.iterdir())


def test_force_never_replaces_a_file_that_no_export_wrote(talker, tmp_path):
    source = talker()
    out = lowering.export(RIFTCO, tmp_path / "out")
    (out / "tokenizer.json").write_text("mine")
    for folder, message in ((out, r"tokenizer\.json is not"), (source, "not an earlier export")):
        before = contents(folder)
        with pytest.raises(LoweringError, match=message):
            lowering.export(source, folder, force=True)
        assert contents(folder) == before


def test_a_manifest_cannot_make_force_remove_files_elsewhere(tmp_path):
    out = lowering.export(RIFTCO, tmp_path / "out")
    (tmp_path / "mine").write_text("mine")
    manifest = json.loads((out / "lowering.json").read_text())
    manifest["files"]["../mine"] = 4
    (out / "lowering.json").write_text(json.dumps(manifest))
    lowering.export(RIFTCO, out, force=True)
    assert (tmp_path / "mine").read_text() == "mine"


def test_a_disk_that_fills_leaves_the_earlier_export_whole(tmp_path):
    def fill(written, total):
        if written > total / 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    out = lowering.export(RIFTCO, tmp_path / "out")
    before = contents(out)
    for folder in (out, tmp_path / "new" / "deeper"):
        with pytest.raises(LoweringError, match="No space left"):
            lowering.export(LOOP_SMALL, folder, force=True, progress=fill)
    assert contents(out) == before
    assert sorted(tmp_path.rglob("*")) == sorted([out, *(out / name for name in before)])


@pytest.mark.parametrize("renames", range(10))
def test_an_interrupted_swap_puts_the_earlier_export_back(exported, tmp_path, monkeypatch, renames):
    out = shutil.copytree(exported(RIFTCO), tmp_path / "out")
    before, count, rename = contents(out), itertools.count(), Path.rename

    def interrupted(source, destination):
        if next(count) == renames:
            raise KeyboardInterrupt
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lowering.export(LOOP_SMALL, out, force=True)
    assert contents(out) == before


def test_a_name_that_the_system_refuses_is_a_clear_error(tmp_path):
    with pytest.raises(LoweringError, match="could not be written"):
        lowering.export(RIFTCO, tmp_path / ("a" * 300))


def test_a_disk_that_is_too_small_is_refused_before_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(LoweringError, match="the disk has 1,000 free"):
        lowering.export(RIFTCO, tmp_path / "out")


def test_a_killed_export_leaves_no_model_and_the_next_one_clears_up(tmp_path):
    script = (
        "import lowering, os, sys\n"
        "lowering.export(*sys.argv[1:], progress=lambda done, _: done and os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", script, RIFTCO, tmp_path / "out"]).returncode == 9
    assert [path.name[0] for path in tmp_path.iterdir()] == ["."]
    lowering.export(RIFTCO, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_more_than_two_gigabytes_of_weights_export_and_run(tmp_path):
    """The head lies past 2^31 bytes. Each of its logits is checked against the stored row."""
    spec = dataclasses.replace(DENSE, vocabulary_size=1 << 21, model_width=256, block_count=1)
    weights = drawn(dataclasses.replace(spec, vocabulary_size=64), dtype=np.dtype(np.float16))
    small = save_checkpoint(
        tmp_path / "small", dataclasses.replace(spec, vocabulary_size=64), weights
    )
    for name in ("token_embedding.weight", "language_model_head.weight"):
        weights[name] = np.tile(weights[name], (1 << 15, 1))
    large = lowering.export(save_checkpoint(tmp_path / "large", spec, weights), tmp_path / "out")
    assert (large / "model.onnx.data").stat().st_size > 1 << 31
    got = lowering.Session(large).sequence().feed([(1 << 21) - 1, 5])
    wanted = lowering.Session(lowering.export(small, tmp_path / "little")).sequence().feed([63, 5])
    np.testing.assert_array_equal(got, np.tile(wanted, 1 << 15))
    shutil.rmtree(tmp_path)


def test_a_real_model_keeps_its_accuracy_at_the_default_precision(exported, smol):
    ((ids, wanted),) = reference_logits(Path(smol), [TEXT])
    session = lowering.Session(exported(smol))
    sequence = session.sequence()
    got = [*sequence.score(ids[:-20]), *(sequence.feed([token]) for token in ids[-20:])]
    assert mean_kl(wanted, np.array(got)) < 3e-4
