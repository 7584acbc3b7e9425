"""Ops on a quantized matrix stored as panels of 32 rows: bytes of [panels, spans, 32 * span_bytes].

A span of a panel holds, in order:

    scales        float16 [terms, 32 rows]
    multipliers   int8 [groups, terms, 32 rows], if the span has several groups
    codes         for each 32 columns, `bits` lines of [32 rows, 4 columns] bytes

Four columns side by side are what the processors' byte dot products take, and 32 columns make eight
such quads. Codes are cut into a low part of 4 or 8 bits, and a high part of the rest. A part of w
bits takes w lines: quad q is in line q % w, shifted left by q // w * w.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from numpy.typing import NDArray
from onnx import TensorProto

from lowering.ops.cpu.panels import PANEL_WIDTH, panel_count, panel_product_cost, whole_panels
from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.ops.record import CPU, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import activations, size
from lowering.ops.traits import (
    PER_TOKEN,
    free,
)
from lowering.weights.layouts import Layout, Quantized


def to_quantized_panels(rows: Quantized) -> NDArray[np.uint8]:
    parts = [rows.scales, rows.multipliers, to_lines(rows.codes, rows.layout.bits)]
    return in_spans([part for part in parts if part is not None], rows.scales.shape[1])


def in_spans(parts: list[NDArray[Any]], spans: int) -> NDArray[np.uint8]:
    """Lay out arrays that each have a first axis for the rows, with 32 rows side by side."""
    panels = panel_count(len(parts[0]))

    def by_span(values: NDArray[Any]) -> NDArray[np.uint8]:
        lanes_last = whole_panels(values).reshape(panels, PANEL_WIDTH, -1).swapaxes(1, 2)
        return np.ascontiguousarray(lanes_last).view(np.uint8).reshape(panels, spans, -1)

    return np.concatenate(list(map(by_span, parts)), axis=2)


def to_lines(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint32]:
    quads = np.ascontiguousarray(codes).view(np.uint32).reshape(len(codes), -1, 8)
    if bits == 8:
        return quads
    lines = np.zeros((*quads.shape[:2], bits), np.uint32)
    # The high part starts at bit 4 of a code, and at line 4.
    for start, width in ((0, 4), (4, bits - 4)):
        for quad in range(8 if width else 0):
            part = quads[..., quad] >> start & 0x01010101 * ((1 << width) - 1)
            lines[..., start + quad % width] |= part << quad // width * width
    return lines


def layout_attributes(layout: Layout) -> dict[str, int]:
    return {"bits": layout.bits, "span": layout.span, "offsets": int(layout.offsets)}


def FromQuantizedPanels(
    panels: Tensor, row_count: int, bits: int, span: int, offsets: int
) -> Tensor:
    terms = op.Unsqueeze(offsets, [0]) + 1
    group = op.Where(bits == 6, [16], [32])
    groups = span / group
    multiplied_groups = op.Where(groups > 1, groups, 0)
    scales_end = 64 * terms
    codes_start = scales_end + 32 * terms * multiplied_groups
    by_span = op.Shape(panels, end=2)

    # No standard op reads bytes as float16, so this is that type's definition.
    pairs = op.Reshape(op.Slice(panels, [0], scales_end, [2]), [0, 0, 1, -1, 32, 2])
    low_byte, high_byte = op.Split(op.Cast(pairs, to=TensorProto.INT32), axis=5, num_outputs=2)
    exponent = op.Mod(high_byte / 4, 32)
    fraction = op.Mod(high_byte, 4) * 256 + low_byte + 1024 * op.Min(exponent, 1)
    signed = op.Cast(fraction * (1 - high_byte / 128 * 2), to=TensorProto.FLOAT)
    scales = signed * op.Pow(2.0, op.Cast(op.Max(exponent, 1) - 25, to=TensorProto.FLOAT))

    stored = op.Cast(op.Slice(panels, scales_end, codes_start, [2]), to=TensorProto.FLOAT)
    stored = op.Where(stored > 127.0, stored - 256.0, stored)
    padding = op.Concat([0], 32 * terms * (groups - multiplied_groups), axis=0)
    multipliers = op.Reshape(
        op.Pad(stored, padding, 1.0, [2]), op.Concat(by_span, groups, terms, [32, 1], axis=0)
    )
    group_terms = op.Transpose(scales * multipliers, perm=[3, 0, 4, 1, 2, 5])

    whole = own.Codes(op.Slice(panels, codes_start, op.Shape(panels, start=2), [2]), bits=bits)
    codes = op.Reshape(
        op.Cast(whole, to=TensorProto.FLOAT), op.Concat([0, 32, -1], groups, group, axis=0)
    )

    has_offsets = op.Cast(offsets, to=TensorProto.FLOAT)
    middle = op.Pow(2.0, op.Cast(bits - 1, to=TensorProto.FLOAT)) * (1.0 - has_offsets)
    values = (codes - middle) * group_terms[0] + op.Gather(group_terms, offsets) * has_offsets
    return op.Slice(op.Flatten(values, axis=2), [0], op.Unsqueeze(row_count, [0]))


def Codes(stored: Tensor, bits: int) -> Tensor:
    """Unpack the lines in [panels, spans, bytes] to [panels, 32 rows, columns]."""
    lines = op.Reshape(stored, op.Concat([0, -1], op.Unsqueeze(bits, [0]), [32, 4], axis=0))
    low_bits = op.Where(bits == 8, 8, op.Constant(value_int=4))
    low = own.CodePart(lines, op.Constant(value_int=0), low_bits)
    high = own.CodePart(lines, low_bits, bits - low_bits)
    return op.Reshape(op.Transpose(low + high * 16, perm=[0, 3, 1, 2, 4]), [0, 32, -1])


def _codes_rule(stored: Type, bits: int) -> Type:
    panels, spans, _ = stored.shape
    return Type(stored.dtype, (panels, PANEL_WIDTH, int(spans) * stored.width // (4 * bits)))


def _codes_sample(random: Generator) -> Case:
    bits = random.choice([4, 5, 6, 8]).item()
    shape = size(random, 3), size(random, 5), 128 * bits * size(random, 4)
    return Case([random.integers(256, size=shape, dtype=np.uint8)], {"bits": bits})


def CodePart(lines: Tensor, first_line: Tensor, width: Tensor) -> Tensor:
    """[panels, runs, lines, 32, 4] -> [panels, runs, 8 quads, 32, 4]. No width gives zeros."""
    quads = op.Range(op.Constant(value_int=0), 8, 1)
    line_count = op.Max(width, 1)
    held_in = op.Where(width > 0, first_line + op.Mod(quads, line_count), 0)
    shifts = op.Cast(op.Unsqueeze(quads / line_count * width, [1, 2]), to=TensorProto.UINT8)
    mask = op.Cast(op.Pow(2.0, op.Cast(width, to=TensorProto.FLOAT)) - 1.0, to=TensorProto.UINT8)
    # The mask comes first, for the reason that `FromNBits` gives.
    masks = op.BitShift(mask, shifts, direction="LEFT")
    masked = op.BitwiseAnd(op.Gather(lines, held_in, axis=2), masks)
    return op.BitShift(masked, shifts, direction="RIGHT")


def _code_part_rule(lines: Type, first_line: Type, width: Type) -> Type:
    return Type(lines.dtype, (*lines.shape[:2], 8, *lines.shape[3:]))


def _code_part_sample(random: Generator) -> Case:
    lines = random.integers(256, size=(size(random, 3), size(random, 5), 6, 32, 4), dtype=np.uint8)
    return Case([lines, np.array(4), np.array(random.integers(3))])


def _from_panels_rule(panels: Type, row_count: int, bits: Any, span: Any, offsets: int) -> Type:
    count, spans, span_bytes = panels.shape
    require(count == panel_count(row_count), "panels hold row_count rows")
    require(span_bytes == PANEL_WIDTH * Layout(bits, span, bool(offsets)).span_bytes, "that layout")
    return Type(ir.DataType.FLOAT, (row_count, int(spans) * span))


def QuantizedLinear(
    x: Tensor, panels: Tensor, row_count: int, bits: int, span: int, offsets: int
) -> Tensor:
    """The kernel rounds x to 8 bits in each group, and to 15 in a group that has outliers."""
    weight = own.FromQuantizedPanels(
        panels, row_count=row_count, bits=bits, span=span, offsets=offsets
    )
    return own.Linear(x, weight)


def QuantizedEmbedding(
    ids: Tensor, panels: Tensor, row_count: int, bits: int, span: int, offsets: int
) -> Tensor:
    table = own.FromQuantizedPanels(
        panels, row_count=row_count, bits=bits, span=span, offsets=offsets
    )
    return own.Embedding(ids, table)


def sample_rows(random: Generator) -> Quantized:
    """Any layout, with codes and multipliers over their whole range, and values near 1."""
    bits, span = random.choice([4, 5, 6, 8]).item(), random.choice([32, 64, 128, 256]).item()
    layout = Layout(bits, span, offsets=random.random() < 0.5)
    rows, spans = size(random, 100), size(random, 700 // layout.span)
    codes = random.integers(1 << layout.bits, size=(rows, spans * layout.span), dtype=np.uint8)
    scales = random.standard_normal((rows, spans, layout.terms))
    scales[..., 0] /= 1 << layout.bits
    if not layout.multiplied:
        return Quantized(layout, codes, scales.astype(np.float16))
    shape = (rows, codes.shape[1] // layout.group, layout.terms)
    multipliers = random.integers(-128, 128, shape, np.int8)
    return Quantized(layout, codes, (scales / 64).astype(np.float16), multipliers)


def _case(rows: Quantized, *others: NDArray[Any]) -> Case:
    attributes = {"row_count": len(rows.codes), **layout_attributes(rows.layout)}
    return Case([*others, to_quantized_panels(rows)], attributes)


def _linear_sample(random: Generator) -> Case:
    """Each 16 values of x are whole steps, up to 127, so the kernel's rounding loses nothing."""
    rows = sample_rows(random)
    width = rows.codes.shape[1]
    x = np.clip(np.rint(40 * activations(random, width, 300)), -127, 127)
    x[..., random.integers(16) :: 16] = random.choice([-127, 127])
    steps = random.uniform(0.01, 0.04, (*x.shape[:2], width // 32)).repeat(32, axis=2)
    return _case(rows, (x * steps / width**0.5).astype(np.float32))


def _embedding_sample(random: Generator) -> Case:
    rows = sample_rows(random)
    return _case(rows, random.integers(len(rows.codes), size=(size(random, 3), size(random, 40))))


CODES = Op(Codes, _codes_rule, _codes_sample, version=1, reach=PER_TOKEN, matrices=(), cost=free)
CODE_PART = Op(
    CodePart, _code_part_rule, _code_part_sample, version=1, reach=PER_TOKEN, matrices=(), cost=free
)
FROM_QUANTIZED_PANELS = Op(
    FromQuantizedPanels,
    _from_panels_rule,
    lambda r: _case(sample_rows(r)),
    version=1,
    reach=PER_TOKEN,
    matrices=("panels",),
    cost=free,
)
QUANTIZED_LINEAR = Op(
    QuantizedLinear,
    lambda x, panels, **layout: LINEAR.rule(x, _from_panels_rule(panels, **layout)),
    _linear_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=("panels",),
    cost=panel_product_cost,
    kernels=CPU,
)
QUANTIZED_EMBEDDING = Op(
    QuantizedEmbedding,
    lambda ids, panels, **layout: EMBEDDING.rule(ids, _from_panels_rule(panels, **layout)),
    _embedding_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=("panels",),
    cost=free,
    kernels=CPU,
)
