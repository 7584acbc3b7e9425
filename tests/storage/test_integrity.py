"""An export whose files are not the ones that were written is refused, and fails `verify`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from models import DENSE, LOOPED, PARITY, drawn, save_checkpoint

import lowering
from lowering import LoweringError
from lowering.storage import checksums
from lowering.tools.verify.verification import verify
from lowering.tools.viewer.viewed_model import open_viewed_model

LOOP_SMALL = PARITY / "loop-small"


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported(LOOP_SMALL, "cpu", "int4"), tmp_path / "out")


@pytest.fixture
def sparse_samples(monkeypatch):
    """Sample a tiny file as thinly as a real model's is."""
    monkeypatch.setattr(checksums, "_SAMPLES", 4)
    monkeypatch.setattr(checksums, "_SAMPLE_BYTES", 32)


def flip(path, place, bit=0):
    content = bytearray(path.read_bytes())
    content[place] ^= 1 << bit
    path.write_bytes(content)


@pytest.mark.parametrize("target", ["cpu", "cuda", "ort", "onnx"])
@pytest.mark.parametrize("zeros", [1, 50_000])
def test_weights_that_end_in_zeros_are_refused(tmp_path, sparse_samples, target, zeros):
    path = lowering.export(LOOP_SMALL, tmp_path, target) / "model.onnx.data"
    path.write_bytes(path.read_bytes()[:-zeros] + bytes(zeros))
    with pytest.raises(LoweringError, match=r"model\.onnx\.data is damaged"):
        lowering.Session(tmp_path)


def test_the_weights_of_a_model_that_differs_in_one_number_are_refused(tmp_path, sparse_samples):
    weights = drawn(LOOPED)
    first = lowering.export(save_checkpoint(tmp_path / "a", LOOPED, weights), tmp_path / "first")
    weights["blocks.0.attention.key.weight"][9, 9] += 1
    second = lowering.export(save_checkpoint(tmp_path / "b", LOOPED, weights), tmp_path / "second")
    shutil.copy(second / "model.onnx.data", first)
    with pytest.raises(LoweringError, match="another export's"):
        lowering.Session(first)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json"])
def test_a_listed_file_that_is_gone_is_refused(talker, tmp_path, name):
    out = lowering.export(talker(), tmp_path / "out")
    for unused in ("genai_config.json", "liblowering_cpu.so"):
        (out / unused).unlink()
    assert lowering.Session(out).generate("a", 1)
    (out / name).unlink()
    with pytest.raises(LoweringError, match=f"{name} is missing"):
        lowering.Session(out)


@pytest.mark.parametrize("target", ["cpu", "ort"])
def test_verify_finds_one_flipped_bit_anywhere_in_the_weights(tmp_path, sparse_samples, target):
    out = lowering.export(DENSE, tmp_path, target, "int4", random_weights=0)
    path, random = out / "model.onnx.data", np.random.default_rng(0)
    size = path.stat().st_size
    for place in [0, size - 17, size - 1, *random.integers(size, size=5)]:
        flip(path, place)
        report = verify(out, DENSE, random_weights=0, tokens=2, threads=1)
        assert not report.passed
        assert report.damaged_files[0].startswith("model.onnx.data")
        flip(path, place)
    assert verify(out, DENSE, random_weights=0, tokens=2, threads=1).passed


def test_a_flipped_bit_in_the_graph_is_refused(folder):
    path, random = folder / "model.onnx", np.random.default_rng(0)
    for place in random.integers(path.stat().st_size, size=20):
        flip(path, place)
        with pytest.raises(LoweringError, match=r"model\.onnx is damaged"):
            lowering.Session(folder)
        flip(path, place)


def test_an_undecodable_name_in_a_graph_with_no_checksum_is_a_clear_error(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats" / "1-bf16", tmp_path / "out")
    content = (folder / "model.onnx").read_bytes()
    (folder / "model.onnx").write_bytes(content.replace(b"input_ids", b"input\xdfids", 1))
    with pytest.raises(LoweringError, match=r"model\.onnx"):
        lowering.Session(folder)


@pytest.mark.parametrize(
    "edit",
    [
        {"target": "onnx"},
        {"precision": "int3"},
        {"end_tokens": "2"},
        *(
            {"spec": {field: value}}
            for field, values in {
                "block_count": (0, 2, 4, 10**12),
                "loop_count": (-1, 1, 3),
                "query_head_count": (0,),
                "key_value_head_count": (-2, 1),
                "head_width": (8,),
                "vocabulary_size": (5, 1000),
                "loop_window": (None, -3),
            }.items()
            for value in values
        ),
    ],
    ids=str,
)
def test_an_edited_manifest_of_format_1_is_refused_by_name(tmp_path, edit):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats" / "1-int4", tmp_path / "out")
    manifest = json.loads((folder / "lowering.json").read_text())
    edited = manifest | edit | {"spec": manifest["spec"] | edit.get("spec", {})}
    (folder / "lowering.json").write_text(json.dumps(edited))
    with pytest.raises(LoweringError, match=r"lowering\.json"):
        lowering.Session(folder)


@pytest.mark.parametrize(
    "edit",
    [
        {"caches": []},
        {"caches": [{"number": 0, "heads": 2, "head_width": 16, "ring_window": None}]},
        {"inputs": ["input_ids"]},
        {"vocabulary_size": 5},
        {"maximum_context": 0},
        {"states": [{"name": "of a later release"}]},
        {"of a later release": 1},
    ],
    ids=str,
)
def test_an_edited_interface_is_refused_by_name(folder, edit):
    manifest = json.loads((folder / "lowering.json").read_text())
    manifest["interface"] |= edit
    (folder / "lowering.json").write_text(json.dumps(manifest))
    with pytest.raises(LoweringError, match=r"lowering\.json"):
        lowering.Session(folder)


def test_an_open_session_never_takes_the_tokenizer_of_a_later_export(talker, tmp_path):
    source = talker()
    session = lowering.Session(lowering.export(source, tmp_path / "out"))
    lowering.export(source, tmp_path / "out", force=True, random_weights=1)
    with pytest.raises(LoweringError, match="was replaced"):
        session.generate("a")


def test_an_export_made_of_links_as_in_the_hub_s_cache_runs_and_verifies(folder, tmp_path):
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(folder.iterdir()):
        shutil.copy(path, tmp_path / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    assert verify(snapshot, LOOP_SMALL, tokens=20, threads=1).passed


def test_a_tilde_is_the_home_folder_in_every_path(talker, tmp_path, monkeypatch):
    source = talker()
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    (tmp_path / "text").write_text("Some words")
    assert lowering.export(source, "~/tiny") == tmp_path / "tiny"
    assert lowering.Trainer(source).save(Path("~/tuned")) == tmp_path / "tuned"
    assert lowering.Session("~/tiny").generate("a", 1)
    assert verify("~/tiny", source, text=Path("~/text"), threads=1).passed
    assert open_viewed_model("~/tiny").title == "tiny"
    assert not list(Path().iterdir())
