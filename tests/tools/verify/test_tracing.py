import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from models import HAS_CUDA, HAS_GPU

import lowering
from lowering.targets import TARGETS
from lowering.tools.verify.activation_store import ActivationStore
from lowering.tools.verify.probe import Probe
from lowering.tools.verify.tracing import LOGITS, _add_output, run_export
from lowering.tools.verify.verification import verify


@pytest.mark.parametrize("target", TARGETS)
def test_the_traced_run_rounds_as_a_session_does(target, looped_source, tmp_path):
    """At int4, our kernels and their bodies are over 0.01 apart."""
    out, ids = lowering.export(looped_source, tmp_path / "out", target, "int4"), list(range(30))
    with ActivationStore() as store:
        run_export(out, "cpu", 1, ir.load(out / "model.onnx"), [], Probe(ids, 0, 0), store)
        traced = store.read(LOGITS)
    np.testing.assert_allclose(traced, lowering.Session(out, threads=1).logits([ids])[0], atol=1e-4)


def test_a_bfloat16_value_is_fetched_as_float32():
    x = ir.val("x", ir.DataType.FLOAT, [9])
    narrow = ir.val("narrow", ir.DataType.BFLOAT16, [9])
    cast = ir.node("Cast", [x], {"to": narrow.dtype}, outputs=[narrow])
    graph = ir.Graph([x], [], nodes=[cast], opset_imports={"": 21}, name="narrowing")
    _add_output(graph, narrow, None)
    content = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    given = np.random.default_rng(0).standard_normal(9, np.float32)
    (fetched,) = onnxruntime.InferenceSession(content).run(["narrow"], {"x": given})
    np.testing.assert_array_equal(fetched, given.astype(narrow.dtype.numpy()).astype(np.float32))


@pytest.mark.skipif(not HAS_CUDA, reason="the CUDA provider does not load here")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8", "int4"])
def test_the_cuda_provider_is_traced_to_a_verdict(precision, looped_source, exported):
    """The dry GPU computes nothing, so there it has to fail."""
    out = exported(looped_source, "cuda", precision)
    report = verify(out, looped_source, tokens=40, provider="cuda", threads=1)
    assert report.arithmetic
    assert report.passed == HAS_GPU
