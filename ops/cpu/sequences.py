"""Ops on sequences that are packed end to end, with no padding, into one row of tokens.

`sequences` is int64 [sequences, 4], and says how the row is shared out. For each sequence it
gives its tokens in this row, its length with them, its `logit_count` and its `tokens_to_follow`.
A table with no rows stands for a padded batch, which the mask and the two scalars describe.
"""

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from numpy.typing import NDArray
from onnx import TensorProto

from lowering.ops.model.positions import LAST_POSITIONS
from lowering.ops.record import CPU, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import normal, size
from lowering.ops.traits import EVERY_TOKEN, free

FIELD_COUNT = 4
NO_SEQUENCES = np.zeros((0, FIELD_COUNT), np.int64)


def require_table(sequences: Type) -> None:
    is_table = sequences.dtype == ir.DataType.INT64 and sequences.shape[1:] == (FIELD_COUNT,)
    require(is_table, "an int64 table of the sequences")


def sample_table(random: Generator, tokens: list[int], lengths: list[int]) -> NDArray[np.int64]:
    counts = [[size(random, 30) - 1 for _ in tokens] for _ in range(2)]
    return np.stack([tokens, lengths, *counts], axis=1)


def TokensOf(x: Tensor, sequences: Tensor, index: Tensor) -> Tensor:
    """Cut one sequence's tokens out of the row."""
    tokens, place = op.Gather(sequences, 0, axis=1), op.Unsqueeze(index, [0])
    end = op.Gather(op.CumSum(tokens, 0), place)
    return op.Slice(x, end - op.Gather(tokens, place), end, [1])


def _tokens_of_rule(x: Type, sequences: Type, index: Type) -> Type:
    require_table(sequences)
    return Type(x.dtype, (1, "own_tokens", x.width))


def _packed_sample(random: Generator) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    tokens = [size(random, 40) - 1 for _ in range(size(random, 6))]
    table = sample_table(random, tokens, [count + size(random, 99) for count in tokens])
    return normal(random, 1, sum(tokens), size(random, 50)), table


def _tokens_of_sample(random: Generator) -> Case:
    x, table = _packed_sample(random)
    return Case([x, table, np.array(random.integers(len(table)))])


def PackedLastPositions(
    x: Tensor, wanted: Tensor, tokens_to_follow: Tensor, sequences: Tensor, extra: int
) -> tuple[Tensor, Tensor]:
    """Apply LastPositions to each sequence. Also returns the table for the tokens that are left."""
    if op.Size(sequences) == 0:
        kept = own.LastPositions(x, wanted, tokens_to_follow, extra=extra)
        table = op.Identity(sequences)
    else:
        tokens, lengths, each_wants, to_follow = op.Split(sequences, axis=1, num_outputs=4)
        counts = op.Min(op.Max(each_wants + extra - to_follow, 0), tokens)
        ends, places = op.CumSum(tokens, 0), op.Range(0, op.ReduceSum(tokens, keepdims=0), 1)
        inside = op.Cast((places >= ends - counts) & (places < ends), to=TensorProto.INT64)
        chosen = op.NonZero(op.ReduceSum(inside, [0], keepdims=0))
        kept = op.Gather(x, op.Squeeze(chosen, [0]), axis=1)
        table = op.Concat(counts, lengths, each_wants, to_follow, axis=1)
    return kept, table


def _packed_last_positions_rule(
    x: Type, wanted: Type, tokens_to_follow: Type, sequences: Type, extra: int
) -> list[Type]:
    require_table(sequences)
    kept = LAST_POSITIONS.rule(x, wanted, tokens_to_follow, extra)
    assert isinstance(kept, Type)
    return [kept, sequences]


def _packed_last_positions_sample(random: Generator) -> Case:
    padded = LAST_POSITIONS.sample(random)
    if random.random() < 0.3:
        return Case([*padded.inputs, NO_SEQUENCES], padded.attributes)
    x, table = _packed_sample(random)
    return Case([x, *padded.inputs[1:], table], padded.attributes)


TOKENS_OF = Op(
    TokensOf,
    _tokens_of_rule,
    _tokens_of_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
)
PACKED_LAST_POSITIONS = Op(
    PackedLastPositions,
    _packed_last_positions_rule,
    _packed_last_positions_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
    kernels=CPU,
)
