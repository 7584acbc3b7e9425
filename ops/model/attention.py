"""Causal grouped-query attention.

A column is a token's place in its row of the batch, padding included. `mask` is [batch, columns],
nonzero for real tokens, and covers the past and the new ones. Queries are the last columns. A query
sees itself and the real tokens among the `window` - 1 columns before it; window 0 means all.
A `cap` other than 0 is a soft cap on the scores.
"""

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from onnx import TensorProto

from lowering.ops.record import CPU, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import activations, normal, size
from lowering.ops.traits import (
    EVERY_TOKEN,
    PER_TOKEN,
    Cost,
    attention_cost,
    free,
)

SKIPS_OWN_VALUE = "skips_own_value"
"""Marks an attention node whose queries give their own token's value no weight."""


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


def AttentionWeights(
    query: Tensor, keys: Tensor, mask: Tensor, window: int, cap: float = 0.0
) -> Tensor:
    """[batch, key/value heads, the query heads that share one, tokens, columns]"""
    total = op.Squeeze(op.Shape(mask, start=1))
    columns = op.Range(0, total, 1)
    asking = op.Range(total - op.Squeeze(op.Shape(query, start=1, end=2)), total, 1)
    age = op.Unsqueeze(asking, [1]) - columns
    real = op.Unsqueeze(op.Cast(mask, to=TensorProto.BOOL), [1, 2, 3])
    visible = (age == 0) | (real & (age > 0) & (age < op.Where(window == 0, total, window)))

    heads, head_width = op.Shape(keys, start=1, end=2), op.Shape(keys, start=3)
    group = op.Shape(query, start=2) / (heads * head_width)
    grouped = op.Concat(op.Shape(query, end=2), heads, group, head_width, axis=0)
    q = op.Transpose(op.Reshape(query, grouped, allowzero=1), perm=[0, 2, 3, 1, 4])
    k = op.Unsqueeze(op.CastLike(op.Gather(keys, columns, axis=2), query), [2])
    scaled = q / op.Sqrt(op.CastLike(head_width, query))
    scores = op.MatMul(scaled, op.Transpose(k, perm=[0, 1, 2, 4, 3]))
    if op.Cast(cap, to=TensorProto.BOOL):
        scores = own.SoftCap(scores, cap=cap)
    return op.Softmax(scores + op.Where(visible, 0.0, op.Constant(value_float=-3e38)))


def _attention_weights_rule(
    query: Type, keys: Type, mask: Type, window: int, cap: float = 0
) -> Type:
    batch, heads, _, _ = keys.shape
    group, left_over = divmod(query.width, int(heads) * keys.width)
    require(not left_over, "query heads divide into groups")
    require(query.shape[0] == batch == mask.shape[0], "one batch size")
    require(mask.dtype == ir.DataType.INT64 and window >= 0, "an int64 mask, and a window")
    return Type(query.dtype, (batch, heads, group, query.shape[1], mask.shape[1]))


def _attention_weights_cost(query: Type, *_: Type, window: int, cap: float = 0) -> Cost:
    """Count the scores, which are half of attention's work."""
    return Cost(*(count // 2 for count in attention_cost(query, window=window)))


def _attention_weights_sample(random: Generator) -> Case:
    case = _attention_sample(random)
    query, keys, _, mask = case.inputs
    return Case([query, keys, mask], case.attributes)


def Attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, window: int, cap: float = 0.0
) -> Tensor:
    """`keys` and `values` are [batch, heads, slots, head_width], with column c in slot c."""
    v = op.Unsqueeze(op.CastLike(op.Slice(values, [0], op.Shape(mask, start=1), [2]), query), [2])
    attended = op.MatMul(own.AttentionWeights(query, keys, mask, window=window, cap=cap), v)
    return op.Reshape(op.Transpose(attended, perm=[0, 3, 1, 2, 4]), op.Shape(query), allowzero=1)


def AttentionGradient(
    d: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    window: int,
    cap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The probabilities are worked out again, since keeping them takes tokens² memory a block."""
    columns = op.Range(0, op.Squeeze(op.Shape(mask, start=1)), 1)
    heads, head_width = op.Shape(keys, start=1, end=2), op.Shape(keys, start=3)
    grouped = op.Concat(op.Shape(d, end=2), heads, [-1], head_width, axis=0)
    root = op.Sqrt(op.Cast(head_width, to=TensorProto.FLOAT))
    q = op.Transpose(op.Reshape(query, grouped), perm=[0, 2, 3, 1, 4]) / root
    d_out = op.Transpose(op.Reshape(d, grouped), perm=[0, 2, 3, 1, 4])
    k = op.Unsqueeze(op.CastLike(op.Gather(keys, columns, axis=2), query), [2])
    v = op.Unsqueeze(op.CastLike(op.Gather(values, columns, axis=2), query), [2])

    # Depending on d keeps this from being merged with the forward pass's own.
    again = op.Reshape(query, op.Shape(d))
    probabilities = own.AttentionWeights(again, keys, mask, window=window, cap=cap)
    weighted = probabilities * op.MatMul(d_out, op.Transpose(v, perm=[0, 1, 2, 4, 3]))
    d_scores = weighted - probabilities * op.ReduceSum(weighted, [4])
    if op.Cast(cap, to=TensorProto.BOOL):
        scores = op.MatMul(op.Reshape(q, op.Shape(d_out)), op.Transpose(k, perm=[0, 1, 2, 4, 3]))
        d_scores = own.SoftCapGradient(d_scores, scores, cap=cap)
    d_q = op.MatMul(d_scores, k) / root
    d_k = op.MatMul(op.Transpose(d_scores, perm=[0, 1, 2, 4, 3]), q)
    d_v = op.MatMul(op.Transpose(probabilities, perm=[0, 1, 2, 4, 3]), d_out)

    spare_slots = op.Concat([0], op.Shape(keys, start=2, end=3) - op.Shape(columns), axis=0)
    return (
        op.Reshape(op.Transpose(d_q, perm=[0, 3, 1, 2, 4]), op.Shape(d)),
        op.Pad(op.ReduceSum(d_k, [2], keepdims=0), spare_slots, None, [2]),
        op.Pad(op.ReduceSum(d_v, [2], keepdims=0), spare_slots, None, [2]),
    )


def _attention_rule(
    query: Type, keys: Type, values: Type, mask: Type, window: int, cap: float = 0
) -> Type:
    require(keys == values, "keys and values are alike")
    _attention_weights_rule(query, keys, mask, window)
    return query


def _attention_sample(random: Generator) -> Case:
    batch, heads, head_width = size(random, 3), size(random, 3), size(random, 130)
    tokens = size(random, 150)
    total = tokens + size(random, 900) - 1
    if random.random() < 0.2:  # the middle of a long prompt
        tokens, total = tokens + 20, total + 300
    query = 2 * normal(random, batch, tokens, size(random, 5) * heads * head_width)
    cache = normal(random, 2, batch, heads, total + size(random, 20) - 1, head_width)
    keys, values = cache.astype(np.float16 if random.random() < 0.5 else np.float32)
    # Left padding of any length, and at times holes.
    padding = np.array([[size(random, total) - 1] for _ in range(batch)])
    holes = random.random((batch, total)) < random.choice([0, 0, 0.2])
    mask = np.where((np.arange(total) < padding) | holes, 0, 1)
    window = size(random, 200) if random.random() < 0.5 else 0
    return Case([query, keys, values, mask], {"window": window, **sample_cap(random)})


def sample_cap(random: Generator) -> dict[str, float]:
    """Draw the attribute, or leave it out."""
    return {"cap": random.choice([2.0, 50.0]).item()} if random.random() < 0.25 else {}


ATTENTION_WEIGHTS = Op(
    AttentionWeights,
    _attention_weights_rule,
    _attention_weights_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=_attention_weights_cost,
)
SPLIT_HEADS = Op(
    SplitHeads,
    _split_heads_rule,
    _split_heads_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
    gradient=SplitHeadsGradient,
)
ATTENTION = Op(
    Attention,
    _attention_rule,
    _attention_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=attention_cost,
    kernels=CPU,
    gradient=AttentionGradient,
)
