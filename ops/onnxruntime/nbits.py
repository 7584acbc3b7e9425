"""Ops on a quantized matrix stored as onnxruntime's MatMulNBits takes it.

`codes` is bytes of [out, groups, group * bits / 8], at 4 bits (the low half of a byte first) or 8.
A weight is scale * (code - 2 ** (bits - 1)) + offset, with float32 scales of [out, groups], and
offsets of [out, groups] or [out, 1]. `cuda` stores scales as float16 where that is exact.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from numpy.typing import NDArray
from onnx import TensorProto

from lowering.ops.cpu.quantized_panels import sample_rows
from lowering.ops.record import CUDA, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import size
from lowering.ops.traits import (
    PER_TOKEN,
    free,
)
from lowering.weights.layouts import Layout, Quantized


def stored_bits(layout: Layout) -> int:
    return 4 if layout.bits == 4 else 8


def to_nbits(
    rows: Quantized,
) -> tuple[NDArray[np.uint8], NDArray[np.float32], NDArray[np.float32]]:
    """Codes, scales and offsets. Codes of 5 and 6 bits are stored in 8, with no loss."""
    layout, terms = rows.layout, rows.group_terms()
    codes = rows.codes.reshape(len(terms), -1, layout.group)
    middle = 1 << layout.bits - 1
    packed = codes[..., ::2] | codes[..., 1::2] << 4 if layout.bits == 4 else codes + (128 - middle)
    scales = terms[..., 0]
    offsets = terms[..., 1] + middle * scales if layout.offsets else np.zeros_like(scales[:, :1])
    return packed.astype(np.uint8, copy=False), scales, offsets


def FromNBits(codes: Tensor, scales: Tensor, offsets: Tensor, bits: int) -> Tensor:
    """Any axes may stand in the place of `out`."""
    # onnxruntime holds every step of this at once as it loads, so few of them are in float32.
    shifts = op.Cast(op.Range(op.Constant(value_int=0), 8, bits), to=TensorProto.UINT8)
    middle = op.Where(bits == 4, 8.0, op.Constant(value_float=128.0))
    mask = op.Cast(2.0 * middle - 1.0, to=TensorProto.UINT8)
    # OpenVINO shifts by a division that rounds, so no set bit may be shifted out.
    masked = op.BitwiseAnd(op.Unsqueeze(codes, [-1]), op.BitShift(mask, shifts, direction="LEFT"))
    unpacked = op.BitShift(masked, shifts, direction="RIGHT")
    scaled = op.Cast(unpacked, to=TensorProto.FLOAT) * op.Unsqueeze(scales, [-2, -1])
    values = scaled + op.Unsqueeze(offsets - middle * scales, [-2, -1])
    return op.Reshape(values, op.Concat(op.Shape(scales, end=-1), [-1], axis=0))


def _from_nbits_rule(codes: Type, scales: Type, offsets: Type, bits: int) -> Type:
    require(
        codes.shape[:-1] == scales.shape and offsets.width in (1, scales.width), "[out, groups]"
    )
    return Type(ir.DataType.FLOAT, (*scales.shape[:-1], scales.width * codes.width * 8 // bits))


def nbits_case(rows: Quantized, *others: NDArray[Any]) -> Case:
    return Case([*others, *to_nbits(rows)], {"bits": stored_bits(rows.layout)})


def BlockEmbedding(
    ids: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor, bits: int
) -> Tensor:
    """Only the rows that are asked for are unpacked."""
    return own.FromNBits(
        op.Gather(codes, ids), op.Gather(scales, ids), op.Gather(offsets, ids), bits=bits
    )


def _block_embedding_rule(ids: Type, codes: Type, scales: Type, offsets: Type, bits: int) -> Type:
    table = _from_nbits_rule(codes, scales, offsets, bits)
    return Type(table.dtype, (*ids.shape, table.width))


def _block_embedding_sample(random: Generator) -> Case:
    rows = sample_rows(random)
    return nbits_case(
        rows, random.integers(len(rows.codes), size=(size(random, 3), size(random, 9)))
    )


FROM_NBITS = Op(
    FromNBits,
    _from_nbits_rule,
    lambda random: nbits_case(sample_rows(random)),
    version=1,
    reach=PER_TOKEN,
    matrices=("codes",),
    cost=free,
)
BLOCK_EMBEDDING = Op(
    BlockEmbedding,
    _block_embedding_rule,
    _block_embedding_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=("codes",),
    cost=free,
    kernels=CUDA,
)
