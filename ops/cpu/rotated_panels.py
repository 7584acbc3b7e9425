"""Ops on a rotated matrix stored as panels of 32 rows: bytes of [panels, spans, 32 * span_bytes].

lowering/weights/rotated.py says what the numbers mean. A span of a panel holds a bfloat16 scale for
each of its 32 rows, and then its codes, in the lines that ops/cpu/quantized_panels.py describes.
"""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from numpy.typing import NDArray
from onnx import TensorProto

from lowering.ops.cpu.panels import PANEL_WIDTH, panel_count, panel_product_cost
from lowering.ops.cpu.quantized_panels import in_spans, to_lines
from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.ops.record import CPU, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import activations, size
from lowering.ops.traits import PER_TOKEN, free
from lowering.weights.rotated import LEVELS, SPANS, RotatedLayout, RotatedRows, rotate

# The levels of b bits start at 2 ** b.
_ALL_LEVELS = list(map(float, [0] * 16 + [*LEVELS[4], *LEVELS[5], *LEVELS[6]] + [0] * 128))
_ALL_LEVELS += map(float, LEVELS[8])


def to_rotated_panels(rows: RotatedRows) -> NDArray[np.uint8]:
    return in_spans([rows.scales, to_lines(rows.codes, rows.layout.bits)], rows.scales.shape[1])


def Hadamard(x: Tensor, span: Tensor) -> Tensor:
    """Mix each run of the largest power of two that divides the span. It keeps their lengths."""
    run = op.BitwiseAnd(span, op.Neg(span))
    # An entry of the matrix is negative if its row and column share an odd number of bits.
    numbers = op.Unsqueeze(op.Range(op.Constant(value_int=0), op.Squeeze(run), 1), [1])
    digits = op.Cast(op.Mod(numbers / [1, 2, 4, 8, 16, 32, 64, 128], 2), to=TensorProto.FLOAT)
    signs = op.Pow(-1.0, op.MatMul(digits, op.Transpose(digits)))
    sums = op.MatMul(op.Reshape(x, op.Concat([-1], run, axis=0)), signs)
    factor = op.Reciprocal(op.Sqrt(op.Cast(run, to=TensorProto.FLOAT)))
    return op.Reshape(sums * factor, op.Shape(x), allowzero=1)


def _hadamard_sample(random: Generator) -> Case:
    span = random.choice(SPANS, 1)
    return Case([activations(random, size(random, 4) * span.item()), span])


def FromRotatedPanels(
    panels: Tensor, balance: Tensor, row_count: int, bits: int, span: int
) -> Tensor:
    # No standard op reads bytes as bfloat16, so this is that type's definition.
    pairs = op.Reshape(op.Slice(panels, [0], [64], [2]), [0, 0, 32, 2])
    low_byte, high_byte = op.Split(op.Cast(pairs, to=TensorProto.INT32), axis=3, num_outputs=2)
    exponent = op.Mod(high_byte, 128) * 2 + low_byte / 128
    fraction = op.Mod(low_byte, 128) + 128 * op.Min(exponent, 1)
    signed = op.Cast(fraction * (1 - high_byte / 128 * 2), to=TensorProto.FLOAT)
    scales = signed * op.Pow(2.0, op.Cast(op.Max(exponent, 1) - 134, to=TensorProto.FLOAT))

    codes = own.Codes(op.Slice(panels, [64], op.Shape(panels, start=2), [2]), bits=bits)
    first = op.Cast(op.Pow(2.0, op.Cast(bits, to=TensorProto.FLOAT)), to=TensorProto.INT32)
    places = op.Cast(codes, to=TensorProto.INT32) + first
    levels = op.Gather(op.Constant(value_floats=_ALL_LEVELS), places)
    by_span = op.Reshape(levels, op.Concat([0, 32, -1], op.Unsqueeze(span, [0]), axis=0))
    values = by_span * op.Transpose(scales, perm=[0, 2, 1, 3])
    mixed = own.Hadamard(values, op.Unsqueeze(span, [0]))
    rows = op.Reshape(mixed, op.Concat([-1], op.Shape(balance), axis=0))
    return op.Slice(rows, [0], op.Unsqueeze(row_count, [0])) * balance


def _from_panels_rule(panels: Type, balance: Type, row_count: int, bits: Any, span: int) -> Type:
    count, spans, span_bytes = panels.shape
    require(count == panel_count(row_count), "panels hold row_count rows")
    require(span_bytes == PANEL_WIDTH * RotatedLayout(bits, span).span_bytes, "that layout")
    require(balance.shape == (int(spans) * span,), "a balance for each column")
    return Type(ir.DataType.FLOAT, (row_count, balance.width))


def RotatedLinear(
    x: Tensor, panels: Tensor, balance: Tensor, row_count: int, bits: int, span: int
) -> Tensor:
    """The kernel balances and rotates x instead, and rounds it to 8 bits in each span."""
    weight = own.FromRotatedPanels(panels, balance, row_count=row_count, bits=bits, span=span)
    return own.Linear(x, weight)


def RotatedEmbedding(
    ids: Tensor, panels: Tensor, balance: Tensor, row_count: int, bits: int, span: int
) -> Tensor:
    table = own.FromRotatedPanels(panels, balance, row_count=row_count, bits=bits, span=span)
    return own.Embedding(ids, table)


def sample_rows(random: Generator) -> RotatedRows:
    """Draw any layout, with codes over their whole range, and values near 1."""
    layout = RotatedLayout(random.choice(list(LEVELS)).item(), random.choice(SPANS).item())
    rows, spans = size(random, 100), size(random, 2600 // layout.span)
    codes = random.integers(1 << layout.bits, size=(rows, spans * layout.span), dtype=np.uint8)
    scales = random.standard_normal((rows, spans)) / LEVELS[layout.bits][0]
    return RotatedRows(layout, codes, scales.astype(ml_dtypes.bfloat16))


def _case(random: Generator, rows: RotatedRows, *others: NDArray[Any]) -> Case:
    balance = random.choice(np.array([-2, -1, 0.5, 1], np.float32), rows.codes.shape[1])
    attributes = {"row_count": len(rows.codes), **vars(rows.layout)}
    return Case([*others, to_rotated_panels(rows), balance], attributes)


def _linear_sample(random: Generator) -> Case:
    """Once rotated, each span of x is whole steps up to 127, so rounding it loses nothing."""
    rows = sample_rows(random)
    width, span = rows.codes.shape[1], rows.layout.span
    whole = np.clip(np.rint(40 * activations(random, width, 100)), -127, 127)
    whole[..., random.integers(span) :: span] = random.choice([-127, 127])
    steps = random.uniform(0.01, 0.04, (*whole.shape[:2], width // span)).repeat(span, axis=2)
    case = _case(random, rows)
    x = rotate((whole * steps / width**0.5).astype(np.float32), span) / case.inputs[1]
    return Case([x, *case.inputs], case.attributes)


def _embedding_sample(random: Generator) -> Case:
    rows = sample_rows(random)
    ids = random.integers(len(rows.codes), size=(size(random, 3), size(random, 40)))
    return _case(random, rows, ids)


HADAMARD = Op(
    Hadamard,
    lambda x, span: x,
    _hadamard_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=free,
)
FROM_ROTATED_PANELS = Op(
    FromRotatedPanels,
    _from_panels_rule,
    lambda random: _case(random, sample_rows(random)),
    version=1,
    reach=PER_TOKEN,
    matrices=("panels",),
    cost=free,
)
ROTATED_LINEAR = Op(
    RotatedLinear,
    lambda x, *stored, **layout: LINEAR.rule(x, _from_panels_rule(*stored, **layout)),
    _linear_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=("panels",),
    cost=panel_product_cost,
    kernels=CPU,
)
ROTATED_EMBEDDING = Op(
    RotatedEmbedding,
    lambda ids, *stored, **layout: EMBEDDING.rule(ids, _from_panels_rule(*stored, **layout)),
    _embedding_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=("panels",),
    cost=free,
    kernels=CPU,
)
