"""Ops that let one graph take a step through other nodes than a prompt.

A run is a *step* if it has one token of each sequence, and wants that token's logits. `step_rows`
is int64 [1]: the length of the token axis in a step, and 0 in any other run.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from onnx import TensorProto

from lowering.ops.cpu.paged_attention import CACHED_PAGED_ATTENTION
from lowering.ops.cpu.sequences import NO_SEQUENCES, require_table, sample_table
from lowering.ops.record import Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import activations, normal, size
from lowering.ops.traits import EVERY_TOKEN, free

_STEP_AXIS, _JOINED = "step_rows", " + step_rows"


def StepRows(ids: Tensor, wanted: Tensor, tokens_to_follow: Tensor, sequences: Tensor) -> Tensor:
    tokens = op.Shape(ids, start=1)
    padded = op.Concat(
        tokens, tokens, op.Unsqueeze(wanted, [0]), op.Unsqueeze(tokens_to_follow, [0]), axis=0
    )
    # The padded batch's row counts only if the table has none.
    rows = op.Concat(sequences, op.Unsqueeze(padded, [0]), axis=0)
    table = op.Slice(rows, [0], op.Max(op.Shape(sequences, end=1), 1), [0])
    each_has, _lengths, each_wants, to_follow = op.Split(table, axis=1, num_outputs=4)
    stepping = (each_has == 1) & (each_wants > to_follow)
    return tokens * op.ReduceMin(op.Cast(stepping, to=TensorProto.INT64), keepdims=0)


def _step_rows_sample(random: Generator) -> Case:
    tokens = [size(random, 2) for _ in range(size(random, 3))]
    table = sample_table(random, tokens, tokens) if random.random() < 0.7 else NO_SEQUENCES
    return Case([np.zeros((1, sum(tokens)), np.int64), *map(np.array, (1, 0)), table])


def LastRows(x: Tensor, step_rows: Tensor) -> Tensor:
    """Give the last `step_rows` tokens."""
    tokens = op.Shape(x, start=1, end=2)
    return op.Slice(x, tokens - step_rows, tokens, [1])


def OtherRows(x: Tensor, step_rows: Tensor) -> Tensor:
    """Give the tokens before those."""
    return op.Slice(x, [0], op.Shape(x, start=1, end=2) - step_rows, [1])


def _on_axis(x: Type, axis: str) -> Type:
    return Type(x.dtype, (x.shape[0], axis, x.width))


def _other_rows_rule(x: Type, step_rows: Type) -> Type:
    axis = x.shape[1]
    return _on_axis(x, axis.removesuffix(_JOINED) if isinstance(axis, str) else "other_rows")


def _rows_sample(random: Generator) -> Case:
    x = activations(random, size(random, 50))
    return Case([x, np.array([size(random, x.shape[1] + 1) - 1])])


def JoinRows(x: Tensor, last: Tensor) -> Tensor:
    """Undo OtherRows and LastRows."""
    return op.Concat(x, last, axis=1)


def _join_rows_rule(x: Type, last: Type) -> Type:
    require(_on_axis(x, "") == _on_axis(last, ""), "tokens that are alike")
    return _on_axis(x, f"{x.shape[1]}{_JOINED}")


def _join_rows_sample(random: Generator) -> Case:
    x = activations(random, size(random, 50))
    return Case([x, normal(random, len(x), size(random, 3) - 1, x.shape[2])])


def TableIf(sequences: Tensor, step_rows: Tensor, in_step: int) -> Tensor:
    """Keep the table in a step, or else in other runs. Otherwise no sequence has any tokens."""
    other = op.Abs(op.Min(step_rows, 1) - in_step)
    return sequences * (1 - other * op.Constant(value_ints=[1, 0, 0, 0]))


def _table_if_rule(sequences: Type, step_rows: Type, in_step: int) -> Type:
    require_table(sequences)
    return sequences


def _table_if_sample(random: Generator) -> Case:
    *_, table = _step_rows_sample(random).inputs
    return Case([table, random.integers(2, size=1)], {"in_step": int(random.integers(2))})


def PeekingAttention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_keys: Tensor,
    past_values: Tensor,
    mask: Tensor,
    sequences: Tensor,
    key_sequences: Tensor,
    pages: Tensor,
    window: int,
    spare_slots: int,
    cap: float = 0.0,
) -> Tensor:
    """Attend as CachedPagedAttention does, and leave it to another node to store the new keys."""
    attended, _keys, _values = own.CachedPagedAttention(
        query,
        key,
        value,
        past_keys,
        past_values,
        mask,
        sequences,
        key_sequences,
        pages,
        window=window,
        spare_slots=spare_slots,
        cap=cap,
    )
    return attended


def _peeking_rule(*types: Type, **attributes: float) -> Type:
    CACHED_PAGED_ATTENTION.rule(*types, **attributes)
    return types[0]


STEP_ROWS = Op(
    StepRows,
    lambda *_: Type(ir.DataType.INT64, (1,)),
    _step_rows_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
)
LAST_ROWS = replace(
    STEP_ROWS, body=LastRows, rule=lambda x, _: _on_axis(x, _STEP_AXIS), sample=_rows_sample
)
OTHER_ROWS = replace(STEP_ROWS, body=OtherRows, rule=_other_rows_rule, sample=_rows_sample)
JOIN_ROWS = replace(STEP_ROWS, body=JoinRows, rule=_join_rows_rule, sample=_join_rows_sample)
TABLE_IF = replace(STEP_ROWS, body=TableIf, rule=_table_if_rule, sample=_table_if_sample)
PEEKING_ATTENTION = replace(CACHED_PAGED_ATTENTION, body=PeekingAttention, rule=_peeking_rule)
