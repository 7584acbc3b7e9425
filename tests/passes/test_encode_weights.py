import numpy as np
import pytest
from small_decoder import arrays_of, as_weight, model_of, small_spec, write_checkpoint

import lowering
from lowering.graph.editing import weight_of
from lowering.passes.weights.encode_weights import Encoding, encode_weights, matrices
from lowering.quantizer.rows import quantize
from lowering.storage.manifest import WEIGHTS_FILE
from lowering.weights.layouts import Layout
from lowering.weights.lazy import BFLOAT16, FLOAT16, FLOAT32

EVERY_TYPE = {"float32", "float16", "bfloat16", "quantized"}
GATE, UP, DOWN = (f"blocks.0.feed_forward.{name}.weight" for name in ("gate", "up", "down"))
NORM = "blocks.0.feed_forward_norm.scale"
IDS = np.random.default_rng(1).integers(200, size=(1, 40))


def encoded(spec, arrays, precision, native=EVERY_TYPE, rotated=True):
    model = model_of(spec, arrays)
    encode_weights(model, Encoding(precision), native, rotated)
    return {matrix.name: weight_of(matrix) for matrix in matrices(model.graph)}


@pytest.mark.parametrize(
    ("precision", "native", "expected"),
    [
        ("keep", EVERY_TYPE, BFLOAT16),
        ("keep", {"float32"}, FLOAT32),
        ("fp16", EVERY_TYPE, FLOAT16),
        ("fp32", EVERY_TYPE, FLOAT32),
    ],
)
def test_a_float_precision_sets_the_type(precision, native, expected):
    spec = small_spec()
    arrays = {name: values.astype(BFLOAT16) for name, values in arrays_of(spec).items()}
    stored = encoded(spec, arrays, precision, native)[UP].whole()
    np.testing.assert_array_equal(stored, arrays[UP].astype(FLOAT32).astype(expected), strict=True)


@pytest.mark.parametrize(
    ("precision", "value", "rotated"),
    [("fp16", 1e5, True), ("int8", 1e10, False), ("int4", 1e10, False), ("int4", 3e38, True)],
)
def test_a_value_too_large_for_the_precision_is_refused_by_name(precision, value, rotated):
    spec = small_spec()
    arrays = arrays_of(spec)
    arrays[UP][0] = value
    with pytest.raises(lowering.LoweringError, match=f"{UP} has values too large"):
        encoded(spec, arrays, precision, rotated=rotated)[UP].whole()


@pytest.mark.parametrize(("native", "expected"), [(EVERY_TYPE, BFLOAT16), ({"float32"}, FLOAT32)])
def test_a_width_that_is_no_multiple_of_32_is_kept(native, expected):
    spec = small_spec(feed_forward_width=100)
    arrays = {name: values.astype(BFLOAT16) for name, values in arrays_of(spec).items()}
    weights = encoded(spec, arrays, "int4", native)
    assert [name for name, weight in weights.items() if not weight.rotation] == [DOWN]
    np.testing.assert_array_equal(weights[DOWN].whole(), arrays[DOWN].astype(expected), strict=True)


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize(
    ("bits", "precision", "kept"),
    [(4, "int4", True), (6, "int4", False), (6, "int8", True), (8, "int8", True)],
)
def test_a_quantized_source_is_quantized_again_only_to_fewer_bits(bits, precision, kept, rotated):
    spec = small_spec()
    arrays = arrays_of(spec)
    source = quantize(
        as_weight(arrays[UP]), Layout(bits, 16 if bits == 6 else 32), lambda: np.ones(96, "f"), UP
    )
    result = encoded(spec, arrays | {UP: source}, precision, rotated=rotated)[UP]
    assert (result is source) == kept
    assert (result.quantization or result.rotation).layout.bits == (bits if kept else 4)


def test_the_pass_reads_only_a_sample_of_each_matrix():
    def counted(values):
        counts.append(len(values))
        return values

    spec, counts = small_spec(), []
    arrays = arrays_of(spec)
    encoded(spec, arrays | {UP: as_weight(arrays[UP]).mapped(counted, FLOAT32)}, "int4")
    assert sum(counts) == 16


def logit_error(folder, target, precision, channel_scale=1):
    """One channel is scaled and its columns make up for it, so the model stays the same."""
    spec = small_spec()
    arrays = arrays_of(spec)
    arrays[NORM][7] *= channel_scale
    arrays[GATE][:, 7] /= channel_scale
    arrays[UP][:, 7] /= channel_scale
    source = write_checkpoint(folder, spec, arrays)
    exact, rounded = (
        lowering.Session(lowering.export(source, f"{folder}.{name}", target, name)).logits(IDS)
        for name in ("keep", precision)
    )
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_channel_1000_times_larger_or_smaller_costs_groups_nothing(tmp_path, precision):
    ordinary = logit_error(tmp_path / "ordinary", "ort", precision)
    assert logit_error(tmp_path / "large", "ort", precision, 1000) < ordinary
    assert logit_error(tmp_path / "small", "ort", precision, 1e-3) < ordinary


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_balance_undoes_a_channel_1000_times_larger_or_smaller(tmp_path, precision):
    """The matrices stay quantized, so the error is an ordinary one, from other roundings."""
    ordinary = pytest.approx(logit_error(tmp_path / "ordinary", "cpu", precision), rel=0.05)
    assert logit_error(tmp_path / "large", "cpu", precision, 1000) == ordinary
    assert logit_error(tmp_path / "small", "cpu", precision, 1e-3) == ordinary


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(
    ("activation", "column"), [(1000, 1), (1000, 1e-3), (1e-3, 1000), (30, 1 / 30), (1 / 30, 30)]
)
@pytest.mark.parametrize("rotated", [False, True])
def test_an_outliers_neighbours_keep_about_four_bits_or_more(
    precision, activation, column, rotated
):
    spec = small_spec()
    arrays = arrays_of(spec)
    arrays[NORM][7] *= activation
    arrays[UP][:, 7] *= column
    others = np.delete(np.arange(32), 7)
    source = arrays[UP][:, others]
    stored = encoded(spec, arrays, precision, rotated=rotated)[UP].whole()[:, others]
    assert np.linalg.norm(stored - source) < 0.11 * np.linalg.norm(source)


def test_a_looped_export_is_the_same_every_time(tmp_path):
    spec = small_spec(architecture="iquestloopcoder", loop_count=2, loop_window=4)
    first, second = (
        lowering.export(spec, tmp_path / name, precision="int4", random_weights=0) / WEIGHTS_FILE
        for name in "ab"
    )
    assert first.read_bytes() == second.read_bytes()
