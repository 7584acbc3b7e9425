import numpy as np
import onnx_ir as ir
import pytest

import lowering
from lowering.targets import TARGETS
from lowering.tools.verify.probe import Probe
from lowering.tools.verify.shelf import Shelf
from lowering.tools.verify.tracing import LOGITS, run_export


@pytest.mark.parametrize("target", TARGETS)
def test_the_traced_run_rounds_as_a_session_does(target, looped_source, tmp_path):
    """At int4, our kernels and their bodies are over 0.01 apart."""
    out, ids = lowering.export(looped_source, tmp_path / "out", target, "int4"), list(range(30))
    with Shelf() as shelf:
        run_export(out, "cpu", 1, ir.load(out / "model.onnx"), [], Probe(ids, 0, 0), shelf)
        traced = shelf.read(LOGITS)
    np.testing.assert_allclose(traced, lowering.Session(out, threads=1).logits([ids])[0], atol=1e-4)
