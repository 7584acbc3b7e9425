"""A later loop's whole attention as one op, on caches that hold each row's real tokens alone."""

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from onnx import TensorProto

from lowering.ops.cache.in_place import APPEND_HEADS
from lowering.ops.model.loop import GATED_RESIDUAL, LOOP_GATE
from lowering.ops.onnxruntime.attention import HEAD_WIDTH_STEP, WIDEST_CUDA_HEAD
from lowering.ops.record import CUDA, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import normal, size
from lowering.ops.traits import (
    EVERY_TOKEN,
    Cost,
    Window,
    attention_cost,
    free,
    total,
)


def TakeSlots(cache: Tensor, slots: Tensor) -> Tensor:
    """From each row of [batch, heads, slots, head_width], those that its row of `slots` lists."""
    shape = op.Concat(op.Shape(cache, end=2), [1], op.Shape(cache, start=3), axis=0)
    return op.GatherElements(cache, op.Expand(op.Unsqueeze(slots, [1, 3]), shape), axis=2)


def _take_slots_rule(cache: Type, slots: Type) -> Type:
    batch, heads, _, head_width = cache.shape
    require(slots.shape[0] == batch, "one batch size")
    return Type(cache.dtype, (batch, heads, slots.shape[1], head_width))


def _take_slots_sample(random: Generator) -> Case:
    return Case([normal(random, 2, 3, 7, 4), random.integers(7, size=(2, size(random, 9)))])


def LoopAttention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_keys: Tensor,
    past_values: Tensor,
    last: Tensor,
    first_keys: Tensor,
    first_values: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Append to the ring, attend to it and to the first loop's cache, and blend by the gate.

    Row b has `last[b] + 1` tokens, with token t in slot t % slots, and the first loop's cache holds
    them all already. The queries and the new keys are each row's last tokens. Any that would come
    before a row's start are padding: they give zeros, and are not stored.
    """
    q = op.Cast(query, to=TensorProto.FLOAT)
    queries = op.Shape(query, start=1, end=2)
    slot_count = op.Shape(past_keys, start=2, end=3)
    length = op.Unsqueeze(op.Cast(last, to=TensorProto.INT64), [1]) + 1
    past = length - op.Shape(key, start=1, end=2)

    longest = op.Max(op.ReduceMax(length, [0], keepdims=0), queries)
    tokens = length + op.Range(-op.Squeeze(longest), 0, 1)
    real = op.Cast(tokens >= 0, to=TensorProto.INT64)
    first_at = tokens * real
    everything = own.Attention(
        q,
        own.TakeSlots(first_keys, first_at),
        own.TakeSlots(first_values, first_at),
        real,
        window=0,
    )

    # Nothing else reads the past, so the order of the steps is safe with an in-place cache.
    keys = own.AppendHeads(past_keys, key)
    values = own.AppendHeads(past_values, value)
    near = op.Slice(tokens, -queries - window, longest, [1])
    near_at = op.Where(near < past, op.Mod(near, slot_count), near - past + slot_count)
    nearby = own.Attention(
        q,
        own.TakeSlots(keys, near_at),
        own.TakeSlots(values, near_at),
        op.Cast(near >= 0, to=TensorProto.INT64),
        window=window,
    )

    gate = own.LoopGate(q, op.CastLike(gate_weight, q), op.CastLike(gate_bias, q))
    asking = op.Unsqueeze(op.Slice(real, longest - queries, longest, [1]), [2])
    attended = own.GatedResidual(everything, nearby, gate) * op.CastLike(asking, q)

    slots = op.Range(0, op.Squeeze(slot_count), 1)
    newest = length - 1 - op.Mod(length - 1 - slots, slot_count)
    kept_at = op.Where(newest < op.Max(past, 0), slots, newest - past + slot_count)
    return (
        op.CastLike(attended, query),
        own.TakeSlots(keys, kept_at),
        own.TakeSlots(values, kept_at),
    )


def _loop_attention_rule(
    query: Type,
    key: Type,
    value: Type,
    past_keys: Type,
    past_values: Type,
    last: Type,
    first_keys: Type,
    first_values: Type,
    gate_weight: Type,
    gate_bias: Type,
    window: int,
) -> list[Type]:
    alike = key == value and past_keys == past_values and first_keys == first_values
    require(alike, "keys and values that are alike")
    APPEND_HEADS.rule(past_keys, key)
    APPEND_HEADS.rule(first_keys, key)
    LOOP_GATE.rule(query, gate_weight, gate_bias)
    require(gate_weight.width == past_keys.width, "a gate for each query head")
    require(query.width % key.width == 0, "query heads divide into groups")
    require(last == Type(ir.DataType.INT32, query.shape[:1]) and window > 0, "lengths and a window")
    return [query, past_keys, past_values]


def _loop_attention_cost(query: Type, *_: Type, window: int) -> Cost:
    branches = attention_cost(query), attention_cost(query, window=window)
    return total([*branches, LOOP_GATE.cost(query), GATED_RESIDUAL.cost(query)])


def _loop_attention_sample(random: Generator) -> Case:
    batch, heads, group = size(random, 3), size(random, 2), size(random, 8)
    head_width = HEAD_WIDTH_STEP * int(random.integers(1, WIDEST_CUDA_HEAD // HEAD_WIDTH_STEP + 1))
    queries = size(random, 70) if random.random() < 0.6 else 1
    appended = queries + (size(random, 90) if random.random() < 0.3 else 0)  # as trimming leaves
    # Some rows are shorter than the new keys, as those of a padded prompt are.
    lengths = np.array([size(random, 3 * appended + 300) for _ in range(batch)])
    lengths += appended * (random.random(batch) < 0.7)
    window, first_slots = size(random, 200), int(lengths.max()) + size(random, 200) - 1
    slots = min(window, first_slots) + int(random.choice([0, 1, 16]))
    inputs = [
        2 * normal(random, batch, queries, heads * group * head_width),
        *normal(random, 2, batch, appended, heads * head_width),
        *normal(random, 2, batch, heads, slots, head_width),
        (lengths - 1).astype(np.int32),
        *normal(random, 2, batch, heads, first_slots, head_width),
        normal(random, heads * group, head_width) / head_width**0.5,
        normal(random, heads * group),
    ]
    return Case(inputs, {"window": window})


TAKE_SLOTS = Op(
    TakeSlots,
    _take_slots_rule,
    _take_slots_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
)
LOOP_ATTENTION = Op(
    LoopAttention,
    _loop_attention_rule,
    _loop_attention_sample,
    version=1,
    reach=Window(("key", "value")),
    matrices=(),
    cost=_loop_attention_cost,
    kernels=CUDA,
)
