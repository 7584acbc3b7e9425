"""What a few families work out from positions, beyond one table of rotary angles."""

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from numpy.typing import NDArray
from onnx import TensorProto

from lowering.ops.record import Case, Op, Tensor, Type, op, require
from lowering.ops.samples import normal, size
from lowering.ops.traits import PER_TOKEN, free

_NAN = float("nan")


def _positions(random: Generator) -> NDArray[np.int64]:
    return random.integers(99, size=(size(random, 3), 1)) + np.arange(size(random, 40))


def _one_for_each(positions: Type) -> Type:
    require(positions.dtype == ir.DataType.INT64 and len(positions.shape) == 2, "[batch, tokens]")
    return Type(ir.DataType.FLOAT, (*positions.shape, 1))


def PeriodValue(positions: Tensor, values: Tensor, period: int) -> Tensor:
    """Give the first `period` positions the first value, and so on. The last value has no end."""
    place = op.Min(positions / period, op.Shape(values) - 1)
    return op.Unsqueeze(op.Gather(values, place), [2])


def _period_value_sample(random: Generator) -> Case:
    return Case([_positions(random), normal(random, size(random, 9))], {"period": size(random, 50)})


def Alternation(positions: Tensor) -> Tensor:
    """1 at even positions, and -1 at odd ones."""
    odd = op.Cast(positions - positions / 2 * 2, to=TensorProto.FLOAT)
    return op.Unsqueeze(1.0 - 2.0 * odd, [2])


def AnglesByLength(
    positions: Tensor,
    final_lengths: Tensor,
    short_cos: Tensor,
    short_sin: Tensor,
    long_cos: Tensor,
    long_sin: Tensor,
    switch: int,
) -> tuple[Tensor, Tensor]:
    """Choose the long angles for all the tokens of a sequence that is longer than `switch`.

    `final_lengths` says how long each row's, or each token's, sequence will be. Where it is 0, the
    row ends in this run. Such a row must not pass the switch after a past, whose keys have the
    short angles. That is an error, or NaN on a GPU, which cannot raise one.
    """
    at, edge = op.Cast(positions, to=TensorProto.FLOAT), op.Cast(switch, to=TensorProto.FLOAT)
    told = op.Cast(final_lengths, to=TensorProto.FLOAT)
    # On the CUDA provider, ReduceMin and ReduceMax would load cuDNN.
    first, _first_at = op.TopK(at, [1], largest=0)
    last, _last_at = op.TopK(at, [1])
    is_long = op.Where(told > 0.0, told, last + 1.0) > edge
    stale = is_long & (told < 1.0) & (first > 0.0) & (first <= edge)
    zero = op.Gather(op.Constant(value_floats=[0.0]), op.Cast(stale, to=TensorProto.INT64))
    spoiled = op.Unsqueeze(op.Where(stale, op.Constant(value_float=_NAN), zero), [2])
    chosen = op.Unsqueeze(is_long, [2])
    return op.Where(chosen, long_cos, short_cos) + spoiled, op.Where(chosen, long_sin, short_sin)


def _angles_by_length_rule(positions: Type, lengths: Type, *waves: Type, switch: int) -> list[Type]:
    require(set(waves) == {_one_for_each(positions).with_width(waves[0].width)}, "like tables")
    return [*waves[:2]]


def _angles_by_length_sample(random: Generator) -> Case:
    positions = _positions(random)
    waves = normal(random, 4, *positions.shape, size(random, 70))
    lengths = positions[:, -1:] + size(random, 50)
    return Case([positions, lengths, *waves], {"switch": size(random, 200)})


PERIOD_VALUE = Op(
    PeriodValue,
    lambda positions, values, period: _one_for_each(positions),
    _period_value_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=free,
)
ALTERNATION = Op(
    Alternation,
    _one_for_each,
    lambda random: Case([_positions(random)]),
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=free,
)
ANGLES_BY_LENGTH = Op(
    AnglesByLength,
    _angles_by_length_rule,
    _angles_by_length_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=free,
)
