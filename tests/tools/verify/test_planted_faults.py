import json
from itertools import cycle, product

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import lowering
from lowering.passes.caches import trim_positions
from lowering.runtime.binding import Binding
from lowering.targets import TARGETS
from lowering.tools.verify.summary import summary
from lowering.tools.verify.verification import verify

GATE, QUERY = "blocks.1.loop_gate.weight", "blocks.1.attention.query.weight"
OPTIONS = [("cpu", precision) for precision in ("fp32", "fp16", "bf16", "int8", "int4")]
OPTIONS += [("cuda", precision) for precision in ("fp32", "fp16", "int8", "int4")]
OTHER_TARGETS = [(target, "int4") for target in TARGETS if (target, "int4") not in OPTIONS]


def pairs_side_by_side(rows):
    return rows.reshape(16, 2, 8, -1).swapaxes(1, 2).reshape(rows.shape)


# Each fault, and the loop and block where it first shows.
FAULTS = {
    "transposed gate": (lambda m: m.changed({GATE: m.arrays[GATE].T.copy()}), (1, 1)),
    "window too long": (lambda m: m.changed(loop_window=9), (1, 0)),
    "window too short": (lambda m: m.changed(loop_window=7), (1, 0)),
    "unpermuted query": (lambda m: m.changed({QUERY: pairs_side_by_side(m.arrays[QUERY])}), (0, 1)),
    "wrong theta": (lambda m: m.changed(rope_theta=20000.0), (0, 0)),
}


def failure(out, source, tokens=40):
    report = verify(out, source, tokens=tokens, threads=1)
    assert not report.passed, summary(report)
    assert report.notes == []
    return report


def overwrite(out, name, content):
    """Put bytes in the middle of a stored weight."""
    tensor = ir.load(out / "model.onnx").graph.initializers[name].const_value
    with (out / tensor.location).open("r+b") as file:
        file.seek(tensor.offset + tensor.nbytes // 256 * 192)
        file.write(content)


# Every fault where rounding hides the most, and the faults in turn at the finer precisions.
COARSE = [options for options in OPTIONS if "int4" in options]
FINER = [options for options in OPTIONS if options not in COARSE]
PLANTED = [*product(FAULTS, COARSE), *zip(cycle(FAULTS), FINER)]


@pytest.mark.parametrize(("fault", "options"), PLANTED, ids=str)
def test_a_planted_fault_is_found_in_its_block(fault, options, looped, looped_source, forge):
    plant, place = FAULTS[fault]
    report = failure(forge(plant(looped), looped_source, *options), looped_source)
    assert (report.first_wrong_loop, report.first_wrong_block) == place


@pytest.mark.parametrize("options", OPTIONS + OTHER_TARGETS, ids="-".join)
def test_a_few_damaged_bytes_are_found(options, looped_source, tmp_path):
    out = lowering.export(looped_source, tmp_path / "out", *options)
    overwrite(out, "blocks.1.feed_forward.up.weight", bytes(16))
    report = failure(out, looped_source)
    assert report.first_wrong_block == 1
    assert [fault.message.split(":")[0] for fault in report.faults] == [
        "blocks.1.feed_forward.up.weight"
    ]


def test_a_damaged_float16_scale_is_found(looped_source, tmp_path):
    out = lowering.export(looped_source, tmp_path / "out", "cuda", "int4")
    scales = ir.load(out / "model.onnx").graph.initializers[f"{QUERY}.scales"]
    assert scales.dtype == ir.DataType.FLOAT16
    overwrite(out, scales.name, np.float16(0).tobytes())
    (fault,) = failure(out, looped_source).faults
    assert fault.message.startswith(f"{QUERY}: the clipping")


@pytest.mark.parametrize(
    ("target", "calibrated", "measure"),
    [
        ("cpu", False, "the unmixed error, in steps,"),
        ("cpu", True, "the rounding error"),
        ("ort", False, "the clipping"),
        ("ort", True, "the clipping"),
    ],
)
def test_a_clipped_peak_is_found_at_int8(target, calibrated, measure, looped, looped_source, forge):
    clipped = looped.arrays[QUERY].copy()
    peak = np.abs(clipped[5, :32]).max()
    clipped[5, :32] = clipped[5, :32].clip(-0.8 * peak, 0.8 * peak)
    out = forge(looped.changed({QUERY: clipped}), looped_source, target, "int8")
    manifest = json.loads((out / "lowering.json").read_text())
    (out / "lowering.json").write_text(json.dumps(manifest | {"calibrated": calibrated}))
    (fault,) = failure(out, looped_source).faults
    assert fault.message.startswith(f"{QUERY}: {measure} at row 5")


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(
    "matrix", ["token_embedding.weight", QUERY, "blocks.0.feed_forward.down.weight"]
)
def test_a_damaged_balance_is_found(matrix, precision, looped_source, tmp_path):
    out = lowering.export(looped_source, tmp_path / "out", "cpu", precision)
    overwrite(out, f"{matrix}.balance", np.float32(3).tobytes())
    assert failure(out, looped_source).faults[0].message.startswith(matrix)


@pytest.mark.parametrize("precision", ["keep", "int8", "int4"])
@pytest.mark.parametrize(("op", "first"), [("QueryKeyValue", 3), ("GateUp", 2)])
def test_a_fused_node_with_two_matrices_swapped_is_found(
    op, first, precision, looped_source, tmp_path
):
    out = lowering.export(looped_source, tmp_path / "out", "cpu", precision)
    model = onnx.load(out / "model.onnx", load_external_data=False)
    inputs = next(node.input for node in model.graph.node if node.op_type.endswith(op))
    inputs[first], inputs[first + 1] = inputs[first + 1], inputs[first]
    (out / "model.onnx").write_bytes(model.SerializeToString())
    report = failure(out, looped_source)
    assert report.first_wrong == (0, 0)


@pytest.mark.parametrize(("target", "change"), [("cpu", -1), ("cpu", 0), ("ort", 1)])
def test_a_long_window_is_measured_to_the_token(target, change, make_model, forge, tmp_path):
    sizes = {"maximum_context": 2048, "query_head_count": 2, "block_count": 1}
    true = make_model(loop_window=1024, **sizes)
    source = true.save(tmp_path / "source")
    out = forge(true.changed(loop_window=1024 + change), source, target, "int4")
    report = verify(out, source, threads=1)
    assert report.coverage.prompt_tokens > 1024
    if change:
        assert any(f"window of {1024 + change}," in fault.message for fault in report.faults)
    else:
        assert report.passed, summary(report)
        assert report.coverage.windows[0].resolved == 1


def test_a_weight_that_makes_nan_fails_in_its_block(looped_source, tmp_path):
    out = lowering.export(looped_source, tmp_path / "out")
    overwrite(out, "blocks.1.feed_forward.up.weight", np.float32("nan").tobytes())
    report = failure(out, looped_source)
    assert [fault.place for fault in report.faults] == [(0, 1), (0, 1)]


def test_a_fault_in_cached_steps_alone_is_found(looped_source, tmp_path, monkeypatch):
    run = Binding.run

    def one_position_late(self, inputs, *rest):
        late = inputs["position_ids"] + (inputs["input_ids"].size == 1)
        return run(self, inputs | {"position_ids": late}, *rest)

    out = lowering.export(looped_source, tmp_path / "out", "cpu", "int4")
    monkeypatch.setattr(Binding, "run", one_position_late)
    assert failure(out, looped_source).first_wrong == (0, 0)


def test_trimming_too_much_is_found(looped_source, tmp_path, monkeypatch):
    needs = trim_positions._needs

    def no_more_than_three(*arguments):
        return ((i, x, 3 if 3 < n < np.inf else n) for i, x, n in needs(*arguments))

    monkeypatch.setattr(trim_positions, "_needs", no_more_than_three)
    out = lowering.export(looped_source, tmp_path / "out", "cpu", "bf16")
    (fault,) = failure(out, looped_source).faults
    assert fault.message.startswith("the trimmed run")


@pytest.mark.parametrize(
    ("change", "place", "words"),
    [
        ({"block_count": 1}, (0, 1), "lacks this weight"),
        ({"feed_forward_width": 32}, (0, 0), "[32, 256] in the export, and [64, 256]"),
        ({"block_count": 3}, (1, 0), "block 0 of loop 1"),
        ({"loop_count": 3}, None, "the final norm and head"),
    ],
)
def test_an_export_of_another_shape_fails(change, place, words, looped, tmp_path):
    out = lowering.export(looped.changed(**change).spec, tmp_path / "out", random_weights=1)
    report = verify(out, looped.spec, random_weights=1, tokens=20, threads=1)
    assert report.first_wrong == place
    assert any(words in fault.message for fault in report.faults)
    assert report.notes[0].startswith(next(iter(change)))
