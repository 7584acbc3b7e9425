import numpy as np
import onnx_ir as ir
import pytest

from lowering.ops.cpu import rotated_panels
from lowering.ops.cpu.quantized_panels import layout_attributes, sample_rows, to_quantized_panels
from lowering.tools.verify.stored import Stored, stored_weights
from lowering.tools.verify.weight_errors import check_weight
from lowering.weights.lazy import Weight
from lowering.weights.roles import Parameter, Role
from lowering.weights.rotated import rotate

MATRIX = Parameter("w.weight", (), Role.UP)


def graph_of(arrays, op="AnyOp", **attributes):
    values = [ir.val(name, const_value=ir.tensor(array)) for name, array in arrays.items()]
    reader = ir.node(op, values, attributes)
    return ir.Graph([], [], nodes=[reader], initializers=values)


def weight_of(array):
    return Weight(array.shape, array.dtype, lambda start, stop: array[start:stop])


@pytest.mark.parametrize("seed", range(40))
def test_any_rows_of_any_quantized_layout_are_decoded(seed, tmp_path):
    random = np.random.default_rng(seed)
    rows = sample_rows(random)
    true = rows.dequantized()
    panels = {"w": to_quantized_panels(rows)}
    graph = graph_of(panels, row_count=len(true), **layout_attributes(rows.layout))
    weight = stored_weights(tmp_path, graph, {"w": true.shape})["w"].weight
    start = int(random.integers(len(true)))
    assert weight.shape == true.shape
    np.testing.assert_array_equal(weight.rows(start, len(true)), true[start:])


@pytest.mark.parametrize("seed", range(40))
def test_any_rows_of_any_rotated_layout_are_decoded(seed, tmp_path):
    random = np.random.default_rng(seed)
    rows = rotated_panels.sample_rows(random)
    balance = random.standard_normal(rows.codes.shape[1], np.float32)
    true = rotate(rows.dequantized(), rows.layout.span) * balance
    arrays = {"w": rotated_panels.to_rotated_panels(rows), "balance": balance}
    graph = graph_of(arrays, "RotatedLinear", row_count=len(true), **vars(rows.layout))
    weight = stored_weights(tmp_path, graph, {"w": true.shape})["w"].weight
    start = int(random.integers(len(true)))
    assert weight.shape == true.shape
    np.testing.assert_allclose(weight.rows(start, len(true)), true[start:], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize("scale_type", [np.float32, np.float16])
def test_blocks_of_codes_are_decoded_low_nibble_first(bits, offsets, scale_type, tmp_path):
    random = np.random.default_rng(0)
    codes = random.integers(2**bits, size=(5, 3, 32), dtype=np.uint8)
    scales, shifts = random.standard_normal((2, 5, 3), np.float32)
    scales = scales.astype(scale_type)
    packed = codes if bits == 8 else codes[..., ::2] + 16 * codes[..., 1::2]
    graph = graph_of({"w": packed, "w.scales": scales} | ({"w.offsets": shifts} if offsets else {}))
    true = scales[..., None] * (codes - 2.0 ** (bits - 1)) + shifts[..., None] * offsets
    stored = stored_weights(tmp_path, graph, {"w": (5, 96)})["w"]
    assert stored.code_bits == bits
    np.testing.assert_allclose(stored.weight.whole(), true.reshape(5, 96), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("damage", [np.zeros_like, np.negative, np.flip, lambda group: 2 * group])
@pytest.mark.parametrize("loudness", [1, 0.02])
def test_one_damaged_group_fails_where_plain_rounding_passes(bits, damage, loudness):
    groups = np.random.default_rng(0).standard_normal((64, 8, 32), np.float32)
    groups[41, 3] *= loudness
    steps = np.abs(groups).max(axis=2, keepdims=True) / (2 ** (bits - 1) - 1)
    held = np.rint(groups / steps) * steps

    def check():
        stored = Stored(weight_of(held.reshape(64, -1)), bits, span=256)
        return check_weight(MATRIX, weight_of(groups.reshape(64, -1)), stored, f"int{bits}")

    assert not check().faults()
    held[41, 3] = damage(held[41, 3])
    (fault,) = check().faults()
    assert "row 41, columns 96 to 127" in fault.message


def test_a_kept_weight_may_not_be_rounded():
    true = np.random.default_rng(0).standard_normal((4, 40), np.float32)
    stored = Stored(weight_of(true.astype(np.float16)))
    assert not check_weight(MATRIX, weight_of(true), stored, "fp16").faults()
    assert check_weight(MATRIX, weight_of(true), stored, "keep").faults()
