"""Ops that let a graph take rows padded on either side. onnxruntime-genai pads on the right."""

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from onnx import TensorProto

from lowering.ops.model.positions import LAST_POSITIONS
from lowering.ops.record import CUDA, Case, Op, Tensor, Type, op, require
from lowering.ops.samples import size
from lowering.ops.traits import (
    EVERY_TOKEN,
    free,
)

_NAN = float("nan")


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


def LastPlaces(mask: Tensor) -> Tensor:
    """Each row's length, less one."""
    return op.Cast(op.ReduceSum(mask, [1], keepdims=0) - 1, to=TensorProto.INT32)


def ColumnCount(mask: Tensor) -> Tensor:
    return op.Cast(op.Squeeze(op.Shape(mask, start=1)), to=TensorProto.INT32)


def _mask_sample(random: Generator) -> Case:
    return Case([random.integers(2, size=(size(random, 3), size(random, 40)))])


def PlaceTokens(
    ids: Tensor, positions: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Ids and positions with the padding on the right, LastPlaces, and a 0 or a NaN for each token.

    A run whose mask covers only its own tokens starts the rows, and may hold padding. In any other,
    the mask is only counted, so it may be as wide as the cache, as a replayed CUDA graph needs.
    Each token is then real, and gets the NaN unless its position is the one that the count implies.
    """
    tokens = op.Shape(ids, start=1)
    places = op.Range(0, op.Squeeze(tokens), 1)
    real = op.Cast(op.Cast(mask, to=TensorProto.BOOL), to=TensorProto.INT64)
    length, starting = op.ReduceSum(real, [1]), tokens == op.Shape(mask, start=1)

    kept = op.Where(starting, op.Slice(real, [0], tokens, [1]), op.Constant(value_int=1))
    _, order = op.TopK((1 - kept) * tokens + places, tokens, largest=0)
    placed = op.Max(length - tokens, 0) + places
    fits = starting | ((length >= tokens) & (positions == placed))
    last = op.Max(length, op.Where(starting, 1, tokens)) - 1
    return (
        op.GatherElements(ids * kept, order, axis=1),
        placed,
        op.Cast(op.Squeeze(last, [1]), to=TensorProto.INT32),
        op.Unsqueeze(op.Where(fits, 0.0, op.Constant(value_float=_NAN)), [2]),
    )


def _place_tokens_rule(ids: Type, positions: Type, mask: Type) -> list[Type]:
    _move_padding_rule(ids, positions, mask, to_the_left=0)
    return [ids, positions, _last_places_rule(mask), Type(ir.DataType.FLOAT, (*ids.shape, 1))]


def _last_places_rule(mask: Type) -> Type:
    return Type(ir.DataType.INT32, mask.shape[:1])


def _place_tokens_sample(random: Generator) -> Case:
    batch, tokens = size(random, 3), size(random, 300)
    columns = tokens + (size(random, 900) if random.random() < 0.5 else 0)
    mask = (random.random((batch, columns)) < random.choice([0, 0.5, 0.9, 1])).astype(np.int64)
    misplaced = random.random((batch, tokens)) < 0.1
    positions = mask.sum(axis=1, keepdims=True) + np.arange(-tokens, 0) + misplaced
    return Case([random.integers(1, 99, size=positions.shape), positions, mask])


def LastRealPositions(
    x: Tensor, last: Tensor, wanted: Tensor, tokens_to_follow: Tensor, extra: int
) -> Tensor:
    """As LastPositions, for rows that are padded on the right. A short row repeats its first."""
    tokens = op.Squeeze(op.Shape(x, start=1, end=2))
    ends = op.Min(op.Unsqueeze(op.Cast(last, to=TensorProto.INT64), [1]) + 1, tokens)
    count = op.Min(op.Max(wanted + extra - tokens_to_follow, 0), tokens)
    places = op.Max(ends + op.Range(-count, 0, 1), 0)
    wide = op.Concat(op.Shape(places), op.Shape(x, start=2), axis=0)
    return op.GatherElements(x, op.Expand(op.Unsqueeze(places, [2]), wide), axis=1)


def _last_real_positions_rule(
    x: Type, last: Type, wanted: Type, tokens_to_follow: Type, extra: int
) -> Type | list[Type]:
    require(last == Type(ir.DataType.INT32, x.shape[:1]), "a last place for each row")
    return LAST_POSITIONS.rule(x, wanted, tokens_to_follow, extra)


def _last_real_positions_sample(random: Generator) -> Case:
    case = LAST_POSITIONS.sample(random)
    x, *counts = case.inputs
    last = random.integers(2 * x.shape[1], size=len(x), dtype=np.int32)
    return Case([x, last, *counts], case.attributes)


MOVE_PADDING = Op(
    MovePadding,
    _move_padding_rule,
    _move_padding_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
)
LAST_PLACES = Op(
    LastPlaces,
    _last_places_rule,
    _mask_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
)
COLUMN_COUNT = Op(
    ColumnCount,
    lambda mask: Type(ir.DataType.INT32, ()),
    _mask_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
)
PLACE_TOKENS = Op(
    PlaceTokens,
    _place_tokens_rule,
    _place_tokens_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
    kernels=CUDA,
)
LAST_REAL_POSITIONS = Op(
    LastRealPositions,
    _last_real_positions_rule,
    _last_real_positions_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
    kernels=CUDA,
)
