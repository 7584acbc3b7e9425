"""Ops on positions: their rotary angles, and keeping only the last few."""

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from onnx import TensorProto

from lowering.ops.record import CPU, CUDA, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import activations, size
from lowering.ops.traits import (
    EVERY_TOKEN,
    PER_TOKEN,
    free,
)


def RotaryTable(positions: Tensor, frequencies: Tensor, amplitude: float) -> tuple[Tensor, Tensor]:
    """The cosines and sines for just these positions, so no table spans the whole context."""
    angles = op.Unsqueeze(op.Cast(positions, to=TensorProto.FLOAT), [2]) * frequencies
    return op.Cos(angles) * amplitude, op.Sin(angles) * amplitude


def _rotary_table_rule(positions: Type, frequencies: Type, amplitude: float) -> list[Type]:
    require(len(positions.shape) == 2 and len(frequencies.shape) == 1, "[batch, tokens], [pairs]")
    return 2 * [Type(frequencies.dtype, (*positions.shape, frequencies.width))]


def _rotary_table_sample(random: Generator) -> Case:
    positions = random.integers(1 << 17, size=(size(random, 3), size(random, 40)))
    frequencies = random.random(size(random, 70), np.float32)
    return Case([positions, frequencies], {"amplitude": random.uniform(1, 2)})


def PaddedRotaryTable(
    positions: Tensor, frequencies: Tensor, amplitude: float, spare: int
) -> tuple[Tensor, Tensor]:
    """The same table, worked out with `spare` more angles for each position, which it drops."""
    padded = op.Pad(frequencies, op.Concat([0], op.Unsqueeze(spare, [0]), axis=0))
    cos, sin = own.RotaryTable(positions, padded, amplitude=amplitude)
    pairs = op.Shape(frequencies)
    return op.Slice(cos, [0], pairs, [2]), op.Slice(sin, [0], pairs, [2])


def _padded_rotary_table_sample(random: Generator) -> Case:
    case = _rotary_table_sample(random)
    return Case(case.inputs, {**case.attributes, "spare": size(random, 7)})


def LastPositions(x: Tensor, wanted: Tensor, tokens_to_follow: Tensor, extra: int) -> Tensor:
    """What this chunk holds of the whole input's last `wanted + extra` positions."""
    end = op.Shape(x, start=1, end=2)
    start = op.Max(end - op.Max(wanted + extra - tokens_to_follow, 0), 0)
    return op.Slice(x, start, end, [1])


def _last_positions_rule(x: Type, wanted: Type, tokens_to_follow: Type, extra: int) -> Type:
    require(wanted == tokens_to_follow == Type(ir.DataType.INT64, ()), "two int64 scalars")
    batch, _, width = x.shape
    return Type(x.dtype, (batch, f"scored_and_{extra}_more" if extra else "scored", width))


def _last_positions_sample(random: Generator) -> Case:
    wanted, to_follow, extra = (size(random, 30) - 1 for _ in range(3))
    x = activations(random, size(random, 50))
    return Case([x, np.array(wanted), np.array(to_follow)], {"extra": extra})


ROTARY_TABLE = Op(
    RotaryTable,
    _rotary_table_rule,
    _rotary_table_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=free,
)
PADDED_ROTARY_TABLE = Op(
    PaddedRotaryTable,
    lambda positions, speeds, amplitude, spare: _rotary_table_rule(positions, speeds, amplitude),
    _padded_rotary_table_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=free,
)
LAST_POSITIONS = Op(
    LastPositions,
    _last_positions_rule,
    _last_positions_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
    kernels=CPU | CUDA,
)
