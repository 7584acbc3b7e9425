"""Calibrated exports."""

import dataclasses

import numpy as np
import pytest
from models import DENSE, LOOPED, drawn, save_checkpoint

import lowering
from lowering.exporting.calibration_text import users_texts
from lowering.quantizer import calibration
from lowering.storage.manifest import WEIGHTS_FILE, read_manifest
from lowering.tools.benchmarks.accuracy import mean_kl
from lowering.tools.verify.verification import verify

SIZES = {"model_width": 64, "feed_forward_width": 128, "head_width": 16, "maximum_context": 96}
IDS = np.random.default_rng(0).integers(95, size=(4, 90))


def correlated(spec):
    """Weights whose activations lie mostly in a few directions, as a trained model's do."""
    spec, random = dataclasses.replace(spec, **SIZES), np.random.default_rng(0)
    weights = drawn(spec)
    table = weights["token_embedding.weight"]
    few = random.normal(size=(len(table), 4)) @ random.normal(size=(4, 64))
    return spec, weights | {
        "token_embedding.weight": (table + table.std() * few).astype(table.dtype)
    }


def divergence(folder, exact):
    return mean_kl(*(lowering.Session(one, threads=1).logits(IDS) for one in (exact, folder)))


@pytest.mark.parametrize("target", ["cpu", "ort"])
@pytest.mark.parametrize("spec", [DENSE, LOOPED], ids=["dense", "looped"])
def test_a_calibrated_export_is_closer_in_the_same_bytes_and_verifies(spec, target, tmp_path):
    source = save_checkpoint(tmp_path / "source", *correlated(spec))
    exact = lowering.export(source, tmp_path / "exact", precision="fp32")
    plain = lowering.export(source, tmp_path / "plain", target, "int4")
    better = lowering.export(source, tmp_path / "better", target, "int4", calibrate=True)
    assert divergence(better, exact) < 0.9 * divergence(plain, exact)
    assert len({(one / WEIGHTS_FILE).stat().st_size for one in (plain, better)}) == 1
    assert (read_manifest(plain).calibrated, read_manifest(better).calibrated) == (False, True)
    assert verify(better, source, threads=1).faults == []
    assert {path.name for path in tmp_path.iterdir()} == {"source", "exact", "plain", "better"}


def test_a_wide_matrix_is_calibrated_in_sections_and_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_MOST_COLUMNS", 32)
    monkeypatch.setattr(calibration, "_PIECE_ELEMENTS", 1000)
    spec, weights = correlated(DENSE)
    source = save_checkpoint(tmp_path / "source", spec, weights)
    out = lowering.export(source, tmp_path / "out", "ort", "int4", calibrate=True)
    assert verify(out, source, threads=1).faults == []


def test_the_text_decides_the_export_however_it_was_saved(talker, tmp_path):
    source, stages = talker(*correlated(DENSE)), []

    def weights(name, content):
        (file := tmp_path / f"{name}.txt").write_bytes(content)
        out = lowering.export(
            source,
            tmp_path / name,
            precision="int4",
            calibration_text=file,
            calibration_progress=lambda *told: stages.append(told),
        )
        return (out / WEIGHTS_FILE).read_bytes()

    text = b"The tide came in, and went out again. " * 5
    assert weights("plain", text) == weights("marked", b"\xef\xbb\xbf" + text)
    assert weights("other", text.upper()) != weights("again", text)
    finished = {doing for doing, done, total in stages if done == total}
    assert finished == {"Rounding", "Writing text", "Calibrating"}


def test_a_long_text_is_sampled_from_its_start_to_its_end(talker, tmp_path):
    (file := tmp_path / "long.txt").write_text("".join(letter * 100_000 for letter in "abcd"))
    texts = users_texts(file, talker(), (4, 50), 97)
    assert [len(text) for text in texts] == [50] * 4
    assert [chr(32 + text[25]) for text in texts] == list("abcd")


@pytest.mark.parametrize(
    ("content", "precision", "message"),
    [
        (b"Some text", "keep", "needs the precision 'int8' or 'int4', not 'keep'"),
        (b" \n", "int4", "has no text"),
        (b"\xff\xfe", "int4", "cannot be read"),
        (None, "int4", "No such file"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(
    talker, tmp_path, content, precision, message
):
    source, file = talker(), tmp_path / "text.txt"
    if content is not None:
        file.write_bytes(content)
    before = set(tmp_path.iterdir())
    with pytest.raises(lowering.LoweringError, match=message):
        lowering.export(source, tmp_path / "out", precision=precision, calibration_text=file)
    assert set(tmp_path.iterdir()) == before
