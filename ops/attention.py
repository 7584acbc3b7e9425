"""Causal grouped-query attention, by itself and over a cache that is updated in place.

A column is a token's place in its row of the batch, padding included. `mask` is [batch, columns],
nonzero for real tokens, and covers the past and the new ones. Queries are the last columns. A query
sees itself and the real tokens among the `window` - 1 columns before it; window 0 means all.
"""

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from numpy.typing import NDArray
from onnx import TensorProto

from lowering.ops.record import CPU, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import activations, normal, size


def SplitHeads(x: Tensor, head_count: int) -> Tensor:
    """[batch, tokens, heads * head_width] -> [batch, heads, tokens, head_width]"""
    heads = op.Unsqueeze(head_count, [0])
    shape = op.Concat(op.Shape(x, end=2), heads, op.Shape(x, start=2) / heads, axis=0)
    return op.Transpose(op.Reshape(x, shape, allowzero=1), perm=[0, 2, 1, 3])


def SplitHeadsGradient(d: Tensor, x: Tensor, head_count: int) -> Tensor:
    return op.Reshape(op.Transpose(d, perm=[0, 2, 1, 3]), op.Shape(x))


def _split_heads_rule(x: Type, head_count: int) -> Type:
    batch, tokens, _ = x.shape
    require(x.width % head_count == 0, "the width divides into heads")
    return Type(x.dtype, (batch, head_count, tokens, x.width // head_count))


def _split_heads_sample(random: Generator) -> Case:
    heads = size(random, 9)
    return Case([activations(random, heads * size(random, 20))], {"head_count": heads})


def Attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, window: int) -> Tensor:
    """`keys` and `values` are [batch, heads, slots, head_width], with column c in slot c."""
    total = op.Squeeze(op.Shape(mask, start=1))
    reach = op.Where(window == 0, total, window)
    columns = op.Range(0, total, 1)
    asking = op.Range(total - op.Squeeze(op.Shape(query, start=1, end=2)), total, 1)
    age = op.Unsqueeze(asking, [1]) - columns
    real = op.Unsqueeze(op.Cast(mask, to=TensorProto.BOOL), [1, 2])
    visible = (age == 0) | (real & (age > 0) & (age < reach))

    head_width = op.Shape(keys, start=3)
    heads = op.Shape(query, start=2) / head_width
    by_head = op.Concat(op.Shape(query, end=2), heads, head_width, axis=0)
    attended = op.Attention(
        op.Transpose(op.Reshape(query, by_head, allowzero=1), perm=[0, 2, 1, 3]),
        op.CastLike(op.Gather(keys, columns, axis=2), query),
        op.CastLike(op.Gather(values, columns, axis=2), query),
        visible,
    )
    return op.Reshape(op.Transpose(attended, perm=[0, 2, 1, 3]), op.Shape(query), allowzero=1)


def AttentionGradient(
    d: Tensor, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The probabilities are worked out again, since keeping them takes tokens² memory a block."""
    columns = op.Range(0, op.Squeeze(op.Shape(mask, start=1)), 1)
    asking = op.Slice(columns, op.Neg(op.Shape(d, start=1, end=2)), op.Shape(columns))
    age = op.Unsqueeze(asking, [1]) - columns
    in_reach = (age > 0) & ((window == 0) | (age < window))
    real = op.Unsqueeze(op.Cast(mask, to=TensorProto.BOOL), [1, 2, 3])
    hidden = op.Where((age == 0) | (real & in_reach), 0.0, -1e30)

    # [batch, key/value heads, the query heads that share one, tokens, head_width]
    heads, head_width = op.Shape(keys, start=1, end=2), op.Shape(keys, start=3)
    grouped = op.Concat(op.Shape(d, end=2), heads, [-1], head_width, axis=0)
    root = op.Sqrt(op.Cast(head_width, to=TensorProto.FLOAT))
    q = op.Transpose(op.Reshape(query, grouped), perm=[0, 2, 3, 1, 4]) / root
    d_out = op.Transpose(op.Reshape(d, grouped), perm=[0, 2, 3, 1, 4])
    k = op.Unsqueeze(op.CastLike(op.Gather(keys, columns, axis=2), query), [2])
    v = op.Unsqueeze(op.CastLike(op.Gather(values, columns, axis=2), query), [2])

    probabilities = op.Softmax(op.MatMul(q, op.Transpose(k, perm=[0, 1, 2, 4, 3])) + hidden)
    weighted = probabilities * op.MatMul(d_out, op.Transpose(v, perm=[0, 1, 2, 4, 3]))
    d_scores = weighted - probabilities * op.ReduceSum(weighted, [4])
    d_q = op.MatMul(d_scores, k) / root
    d_k = op.MatMul(op.Transpose(d_scores, perm=[0, 1, 2, 4, 3]), q)
    d_v = op.MatMul(op.Transpose(probabilities, perm=[0, 1, 2, 4, 3]), d_out)

    spare_slots = op.Concat([0], op.Shape(keys, start=2, end=3) - op.Shape(columns), axis=0)
    return (
        op.Reshape(op.Transpose(d_q, perm=[0, 3, 1, 2, 4]), op.Shape(d)),
        op.Pad(op.ReduceSum(d_k, [2], keepdims=0), spare_slots, None, [2]),
        op.Pad(op.ReduceSum(d_v, [2], keepdims=0), spare_slots, None, [2]),
    )


def _attention_rule(query: Type, keys: Type, values: Type, mask: Type, window: int) -> Type:
    batch, heads, _, _ = keys.shape
    require(keys == values, "keys and values are alike")
    require(query.width % (int(heads) * keys.width) == 0, "query heads divide into groups")
    require(query.shape[0] == batch == mask.shape[0], "one batch size")
    require(mask.dtype == ir.DataType.INT64 and window >= 0, "an int64 mask, and a window")
    return query


def CachedAttention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_keys: Tensor,
    past_values: Tensor,
    mask: Tensor,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Append `key` and `value` to the cache, and attend to it. Returns the cache as well.

    The cache holds column c in slot c % slots. So one with a slot for each column is a plain list,
    and a smaller one, which must hold the window, is a ring.
    """
    total = op.Squeeze(op.Shape(mask, start=1))
    slot_count = op.Squeeze(op.Shape(past_keys, start=2, end=3))
    slots = op.Range(0, slot_count, 1)
    past = total - op.Squeeze(op.Shape(key, start=1, end=2))
    # This Gather fails where the cache is too small, as the kernel does.
    reach = op.Gather(slots, op.Where(window == 0, total, op.Min(window, total)) - 1) + 1

    # Nothing else reads the past, so the order of the steps is safe with an in-place cache.
    keys = own.AppendHeads(past_keys, key)
    values = own.AppendHeads(past_values, value)

    first = op.Max(past - reach + 1, 0)
    seen = op.Range(first, total, 1)
    seen_at = op.Where(seen < past, op.Mod(seen, slot_count), seen - past + slot_count)
    attended = own.Attention(
        query,
        op.Gather(keys, seen_at, axis=2),
        op.Gather(values, seen_at, axis=2),
        op.Gather(mask, seen, axis=1),
        window=window,
    )

    newest = total - 1 - op.Mod(total - 1 - slots, slot_count)
    kept_at = op.Where(newest < past, slots, newest - past + slot_count)
    return attended, op.Gather(keys, kept_at, axis=2), op.Gather(values, kept_at, axis=2)


def _cached_attention_rule(
    query: Type, key: Type, value: Type, past_keys: Type, past_values: Type, mask: Type, window: int
) -> list[Type]:
    require(key == value, "the new keys and values are alike")
    _append_heads_rule(past_keys, key)
    return [_attention_rule(query, past_keys, past_values, mask, window), past_keys, past_values]


def AppendHeads(past: Tensor, new: Tensor) -> Tensor:
    """[batch, heads, slots, head_width], followed by [batch, tokens, heads * head_width]."""
    heads, head_width = op.Shape(past, start=1, end=2), op.Shape(past, start=3)
    by_head = op.Reshape(
        new, op.Concat(op.Shape(new, end=2), heads, head_width, axis=0), allowzero=1
    )
    return op.Concat(past, op.CastLike(op.Transpose(by_head, perm=[0, 2, 1, 3]), past), axis=2)


def _append_heads_rule(past: Type, new: Type) -> Type:
    batch, heads, slots, head_width = past.shape
    require(new.shape[0] == batch and new.width == int(heads) * past.width, "the same heads")
    return Type(past.dtype, (batch, heads, f"{slots} + {new.shape[1]}", head_width))


def _append_heads_sample(random: Generator) -> Case:
    _, key, _, past_keys, _, _ = _cached_attention_sample(random).inputs
    return Case([past_keys, key])


def _cached_attention_sample(random: Generator) -> Case:
    batch, heads, head_width = size(random, 3), size(random, 3), size(random, 130)
    new, past = size(random, 150), size(random, 900) - 1
    window = size(random, 200) if random.random() < 0.5 else 0
    slots = (window or past + new) + size(random, 20) - 1
    asking = new if random.random() < 0.7 else size(random, new)
    cache_type = np.float16 if random.random() < 0.5 else np.float32
    query = 2 * normal(random, batch, asking, size(random, 5) * heads * head_width)
    key, value = normal(random, 2, batch, new, heads * head_width)
    past_keys, past_values = normal(random, 2, batch, heads, slots, head_width).astype(cache_type)
    mask = _sample_mask(random, batch, past + new)
    return Case([query, key, value, past_keys, past_values, mask], {"window": window})


def _attention_sample(random: Generator) -> Case:
    cached = _cached_attention_sample(random)
    query, _, _, cache, _, mask = cached.inputs
    batch, heads, _, head_width = cache.shape
    slots = mask.shape[1] + size(random, 20) - 1
    keys, values = normal(random, 2, batch, heads, slots, head_width).astype(cache.dtype)
    return Case([query, keys, values, mask], cached.attributes)


def _sample_mask(random: Generator, batch: int, total: int) -> NDArray[np.int64]:
    """Left padding of any length, and at times holes."""
    padding = np.array([[size(random, total) - 1] for _ in range(batch)])
    holes = random.random((batch, total)) < random.choice([0, 0, 0.2])
    return np.where((np.arange(total) < padding) | holes, 0, 1)


SPLIT_HEADS = Op(SplitHeads, _split_heads_rule, _split_heads_sample, gradient=SplitHeadsGradient)
APPEND_HEADS = Op(AppendHeads, _append_heads_rule, _append_heads_sample)
ATTENTION = Op(Attention, _attention_rule, _attention_sample, CPU, AttentionGradient)
CACHED_ATTENTION = Op(CachedAttention, _cached_attention_rule, _cached_attention_sample, CPU)
