import numpy as np
import onnx_ir as ir
import pytest
from loud_channels import with_loud_channels
from models import save_checkpoint

import lowering
from lowering.passes.weights import separate_outliers
from lowering.quantizer import importance
from lowering.tools.verify.summary import summary
from lowering.tools.verify.verification import verify


@pytest.fixture
def verified(tmp_path):
    def export_and_verify(model, *options, damage=lambda out: None):
        source = save_checkpoint(tmp_path / "source", *with_loud_channels(*model))
        damage(out := lowering.export(source, tmp_path / "out", *options))
        return verify(out, source, tokens=24, threads=1)

    return export_and_verify


@pytest.fixture
def nothing_separated(monkeypatch):
    monkeypatch.setattr(separate_outliers, "find_outliers", lambda *_: {})


@pytest.fixture
def nothing_balanced(monkeypatch):
    monkeypatch.setattr(importance, "balance_of", lambda _, columns: np.ones_like(columns[0]))


LOSSES = [
    (("attention", 1000, 0), "cpu", "int4", (0, 0)),
    (("feed-forward", 1000, 1e-4), "cpu", "int4", (0, 1)),
    (("feed-forward", 1000, 0), "ort", "int8", (0, 1)),
    (("feed-forward", 1000, 0.03), "onnx", "int8", (0, 1)),
    (("looped", 300, 0), "ort", "int8", (0, 0)),
    (("head", 1000, 1), "ort", "int8", None),
    (("tied head", 10_000, 0), "cpu", "int4", None),
    (("down", 10_000, 1e-4), "ort", "int8", (0, 1)),
]
each_loss = pytest.mark.parametrize(("model", "target", "precision", "place"), LOSSES, ids=str)


@each_loss
@pytest.mark.usefixtures("nothing_separated", "nothing_balanced")
def test_an_export_that_drowns_the_other_channels_fails(model, target, precision, place, verified):
    report = verified(model, target, precision)
    assert not report.passed, summary(report)
    assert report.first_wrong == place


@each_loss
def test_an_export_that_takes_the_outliers_apart_passes(model, target, precision, place, verified):
    report = verified(model, target, precision)
    assert report.passed, summary(report)


@pytest.mark.usefixtures("nothing_separated")
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_an_outlier_that_the_balance_copes_with_passes(precision, verified):
    report = verified(("feed-forward", 1000, 0), "cpu", precision)
    assert report.passed, summary(report)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_balance_that_drowns_the_other_columns_fails(precision, verified, monkeypatch):
    """Each matrix is rounded as it should be for that balance, so its weights pass."""

    def lopsided(_, columns):
        return np.where(np.arange(len(columns[0])) == 7, np.float32(1e-3), np.float32(1))

    monkeypatch.setattr(importance, "balance_of", lopsided)
    report = verified(("head", 1, 1), "cpu", precision)
    assert not any(check.faults() for check in report.weights)
    assert report.faults[0].message.startswith("token_embedding.weight: the factor by which")
    assert report.first_wrong == (0, 0)


def test_a_damaged_separate_column_is_found(verified):
    def damage(out):
        initializers = ir.load(out / "model.onnx").graph.initializers
        tensor = initializers["language_model_head.weight.outliers"].const_value
        with (out / tensor.location).open("r+b") as file:
            file.seek(tensor.offset + 4 * 5)
            file.write(np.float32(1e-3).tobytes())

    fault, *_ = verified(("head", 1000, 0), "ort", "int4", damage=damage).faults
    assert "the outliers' columns at row 5" in fault.message
