"""Quantized exports on OpenVINO, which turns `BitShift` into a division that rounds."""

import sys

import numpy as np
import onnx_ir as ir
import pytest
from models import DENSE
from one_op import output_types, run_op

import lowering
from lowering.ops.catalog import one_node_model
from lowering.ops.cpu.quantized_panels import CODE_PART
from lowering.ops.onnxruntime.nbits import FROM_NBITS
from lowering.ops.record import DOMAIN
from lowering.passes.inline_bodies import inline_bodies


@pytest.fixture(scope="module")
def run_on_openvino():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "openvino_telemetry", None)  # or importing reports its use
        core = pytest.importorskip("openvino").Core()

    def run(path, inputs):
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        return core.compile_model(path, "CPU", settings)(inputs)[0]

    return run


@pytest.mark.parametrize("op", [FROM_NBITS, CODE_PART], ids=lambda op: op.name)
def test_codes_of_every_layout_unpack_as_on_onnxruntime(op, run_on_openvino, tmp_path):
    for seed in range(9, 15):  # these draw codes of 4, 5, 6 and 8 bits
        case = op.sample(np.random.default_rng(seed))
        dtypes = [output.dtype for output in output_types(op, case)]
        model = one_node_model(DOMAIN, op.name, case.inputs, case.attributes, dtypes)
        for value, array in zip(model.graph.inputs, case.inputs, strict=True):
            value.shape = ir.Shape([None, *array.shape[1:]][: array.ndim])  # any number of rows
        inline_bodies(model)
        ir.save(model, tmp_path / "op.onnx")
        got = run_on_openvino(tmp_path / "op.onnx", case.inputs)
        np.testing.assert_allclose(got, run_op(op, case, kernels=False)[0], atol=1e-5)


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_an_onnx_export_gives_the_logits_of_onnxruntime(precision, exported, run_on_openvino):
    out, ids = exported(DENSE, "onnx", precision), np.random.default_rng(0).integers(97, size=9)
    empty = np.zeros((1, DENSE.key_value_head_count, 0, DENSE.width_per_head), np.float32)
    inputs = {value.name: empty for value in ir.load(out / "model.onnx").graph.inputs}
    inputs |= {
        "input_ids": ids[None],
        "attention_mask": np.ones_like(ids)[None],
        "position_ids": np.arange(len(ids))[None],
    }
    wanted = lowering.Session(out, threads=1).logits([ids])
    np.testing.assert_allclose(run_on_openvino(out / "model.onnx", inputs), wanted, atol=1e-4)
