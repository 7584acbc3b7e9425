"""Ops that let a graph take rows padded on either side. onnxruntime-genai pads on the right."""

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from onnx import TensorProto

from lowering.ops.record import Case, Op, Tensor, Type, op, require
from lowering.ops.samples import activations, size


def MovePadding(
    ids: Tensor, positions: Tensor, mask: Tensor, to_the_left: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Gather each row's padding on one side, and keep its real tokens in their order."""
    tokens, total = op.Shape(ids, start=1), op.Shape(mask, start=1)
    real = op.Cast(op.Cast(mask, to=TensorProto.BOOL), to=TensorProto.INT64)
    new = op.Slice(real, total - tokens, total, [1])
    length, new_length = op.ReduceSum(real, [1]), op.ReduceSum(new, [1])

    # Padding cannot join a cache that it would have to come before. This Gather then fails.
    too_late = op.Where(to_the_left == 1, length - new_length, total - tokens) * (
        tokens - new_length
    )
    zero = op.Gather(op.Constant(value_ints=[0]), op.ReduceMax(too_late, keepdims=0))

    last = op.Where(to_the_left == 1, new, 1 - new)
    _, order = op.TopK(last * tokens + op.Range(zero, op.Squeeze(tokens), 1), tokens, largest=0)
    first = (total - length) * to_the_left
    columns = op.Range(zero, op.Squeeze(total), 1)
    moved = op.Cast((columns >= first) & (columns < first + length), to=TensorProto.INT64)
    return (
        op.GatherElements(ids * new, order, axis=1),
        op.GatherElements(positions, order, axis=1),
        moved,
    )


def _move_padding_rule(ids: Type, positions: Type, mask: Type, to_the_left: int) -> list[Type]:
    require(ids == positions and ids.shape[0] == mask.shape[0], "a position for each id")
    return [ids, positions, mask]


def _move_padding_sample(random: Generator) -> Case:
    ids, positions = random.integers(99, size=(2, size(random, 3), size(random, 40)))
    mask = random.integers(2, size=ids.shape)
    return Case([ids, positions, mask], {"to_the_left": int(random.integers(2))})


def LastRealPositions(x: Tensor, mask: Tensor, wanted: Tensor, tokens_to_follow: Tensor) -> Tensor:
    """As LastPositions, for rows that are padded on the right."""
    tokens, total = op.Shape(x, start=1, end=2), op.Shape(mask, start=1)
    ends = tokens - op.Min(total - op.ReduceSum(mask, [1]), op.Where(total > tokens, [0], tokens))
    count = op.Min(op.Max(wanted - tokens_to_follow, 0), op.Squeeze(tokens))
    places = op.Max(ends + op.Range(-count, 0, 1), 0)
    wide = op.Concat(op.Shape(places), op.Shape(x, start=2), axis=0)
    return op.GatherElements(x, op.Expand(op.Unsqueeze(places, [2]), wide), axis=1)


def _last_real_positions_rule(x: Type, mask: Type, wanted: Type, tokens_to_follow: Type) -> Type:
    require(wanted == tokens_to_follow == Type(ir.DataType.INT64, ()), "two int64 scalars")
    return Type(x.dtype, (x.shape[0], "scored", x.width))


def _last_real_positions_sample(random: Generator) -> Case:
    x = activations(random, size(random, 50))
    batch, tokens, _ = x.shape
    mask = np.arange(tokens) <= random.integers(tokens, size=(batch, 1))
    return Case([x, mask.astype(np.int64), np.array(size(random, 30)), np.array(0)])


MOVE_PADDING = Op(MovePadding, _move_padding_rule, _move_padding_sample)
LAST_REAL_POSITIONS = Op(LastRealPositions, _last_real_positions_rule, _last_real_positions_sample)
