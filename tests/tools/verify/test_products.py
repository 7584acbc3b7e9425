import numpy as np
import onnx_ir as ir
import pytest
from loud_channels import with_loud_channels
from models import save_checkpoint

import lowering
from lowering.passes.weights import separate_outliers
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
@pytest.mark.usefixtures("nothing_separated")
def test_an_export_that_drowns_the_other_channels_fails(model, target, precision, place, verified):
    report = verified(model, target, precision)
    assert not report.passed, summary(report)
    assert report.first_wrong == place


@each_loss
def test_an_export_that_takes_the_outliers_apart_passes(model, target, precision, place, verified):
    report = verified(model, target, precision)
    assert report.passed, summary(report)


@pytest.mark.usefixtures("nothing_separated")
def test_an_outlier_that_the_kernels_cope_with_passes(verified):
    report = verified(("feed-forward", 1000, 0), "cpu", "int8")
    assert report.passed, summary(report)


def test_a_damaged_separate_column_is_found(verified):
    def damage(out):
        initializers = ir.load(out / "model.onnx").graph.initializers
        tensor = initializers["language_model_head.weight.outliers"].const_value
        with (out / tensor.location).open("r+b") as file:
            file.seek(tensor.offset + 4 * 5)
            file.write(np.float32(1e-3).tobytes())

    fault, *_ = verified(("head", 1000, 0), "ort", "int4", damage=damage).faults
    assert "the outliers' columns at row 5" in fault.message
