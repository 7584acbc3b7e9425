"""Ops whose bodies are stock onnxruntime's fused kernels. The `ort` target inlines them."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from onnx import TensorProto
from onnxscript.values import Opset

from lowering.ops.blocks import block_bits, to_blocks
from lowering.ops.linear import LINEAR
from lowering.ops.quantized_panels import sample_rows
from lowering.ops.record import Case, Op, Tensor, Type, op, require
from lowering.ops.samples import activations, normal, size

microsoft: Any = Opset("com.microsoft", 1)

HEAD_WIDTH_STEP = 8
"""GroupQueryAttention fails at run time on a head width that is no multiple of this."""


def StockLinear(x: Tensor, weight: Tensor) -> Tensor:
    return microsoft.FusedMatMul(x, op.Cast(weight, to=TensorProto.FLOAT), transB=1)


def BlockLinear(
    x: Tensor, codes: Tensor, scales: Tensor, inputs: int, outputs: int, bits: int, group: int
) -> Tensor:
    """Without offsets. Accuracy level 4 rounds x to bytes in each group."""
    return microsoft.MatMulNBits(
        x, codes, scales, K=inputs, N=outputs, bits=bits, block_size=group, accuracy_level=4
    )


def _block_linear_rule(
    x: Type, codes: Type, scales: Type, inputs: int, outputs: int, bits: int, group: int
) -> Type:
    require(x.width == inputs and scales.shape == (outputs, inputs // group), "a scale a group")
    require(codes.shape == (*scales.shape, group * bits // 8), "codes that fill the groups")
    return x.with_width(outputs)


def _block_linear_sample(random: Generator) -> Case:
    rows = sample_rows(random)
    (outputs, inputs), layout = rows.codes.shape, rows.layout
    sizes = {
        "inputs": inputs,
        "outputs": outputs,
        "bits": block_bits(layout),
        "group": layout.group,
    }
    return Case([activations(random, inputs), *to_blocks(rows)[:2]], sizes)


def AddNorm(a: Tensor, b: Tensor, scale: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The RMSNorm of a + b, and that sum."""
    normalized, _mean, _spread, total = microsoft.SkipSimplifiedLayerNormalization(
        a, b, scale, epsilon=epsilon
    )
    return normalized, total


def _add_norm_rule(a: Type, b: Type, scale: Type, epsilon: float) -> list[Type]:
    require(
        a == b and scale.shape == (a.width,), "addends that are alike, and a scale for each channel"
    )
    return [a, a]


def _add_norm_sample(random: Generator) -> Case:
    a = activations(random, size(random, 300))
    return Case([a, normal(random, *a.shape), normal(random, a.shape[2])], {"epsilon": 1e-5})


def MaskLengths(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's last real place, and the number of columns."""
    last = op.ReduceSum(mask, [1], keepdims=0) - 1
    columns = op.Squeeze(op.Shape(mask, start=1))
    return op.Cast(last, to=TensorProto.INT32), op.Cast(columns, to=TensorProto.INT32)


def _mask_lengths_rule(mask: Type) -> list[Type]:
    return [Type(ir.DataType.INT32, mask.shape[:1]), Type(ir.DataType.INT32, ())]


def GroupAttention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_keys: Tensor,
    past_values: Tensor,
    last: Tensor,
    columns: Tensor,
    query_heads: int,
    heads: int,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """As CachedAttention, for rows padded on the right. No window is written as -1.

    The cache is never a ring: before onnxruntime 1.32 its rings refuse rows of unequal lengths.
    """
    attended, keys, values = microsoft.GroupQueryAttention(
        query,
        key,
        value,
        past_keys,
        past_values,
        last,
        columns,
        num_heads=query_heads,
        kv_num_heads=heads,
        local_window_size=window,
    )
    return attended, keys, values


def _group_attention_rule(
    query: Type, key: Type, value: Type, keys: Type, values: Type, *_: Type, **counts: int
) -> list[Type]:
    require(key == value and keys == values and keys.width % HEAD_WIDTH_STEP == 0, "whole heads")
    require(query.width == counts["query_heads"] * keys.width, "query_heads heads in the query")
    require(key.width == counts["heads"] * keys.width, "the cache's heads in the new keys")
    return [query, keys, values]


def _group_attention_sample(random: Generator) -> Case:
    heads, group, head_width = size(random, 3), size(random, 3), HEAD_WIDTH_STEP * size(random, 8)
    query = activations(random, heads * group * head_width)
    batch, tokens, _ = query.shape
    new = normal(random, 2, batch, tokens, heads * head_width)
    past = normal(random, 2, batch, heads, tokens + size(random, 9), head_width)
    lengths = np.full(batch, tokens - 1, np.int32), np.array(tokens, np.int32)
    counts = {"query_heads": heads * group, "heads": heads, "window": -1}
    return Case([query, *new, *past, *lengths], counts)


def SharedAttention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    last: Tensor,
    columns: Tensor,
    query_heads: int,
    heads: int,
) -> Tensor:
    """Attend to a cache that another node has filled, by appending no keys to it."""
    nothing = op.Slice(
        query, [0, 0], op.Concat([0], op.Shape(keys, start=3) * heads, axis=0), [1, 2]
    )
    return microsoft.GroupQueryAttention(
        query,
        nothing,
        nothing,
        keys,
        values,
        last,
        columns,
        num_heads=query_heads,
        kv_num_heads=heads,
    )


def _shared_attention_rule(query: Type, keys: Type, values: Type, *_: Type, **counts: int) -> Type:
    require(keys == values and query.width == counts["query_heads"] * keys.width, "whole heads")
    return query


def _shared_attention_sample(random: Generator) -> Case:
    case = _group_attention_sample(random)
    counts = {name: case.attributes[name] for name in ("query_heads", "heads")}
    return Case([case.inputs[0], *case.inputs[3:]], counts)


STOCK_LINEAR = Op(StockLinear, LINEAR.rule, LINEAR.sample)
BLOCK_LINEAR = Op(BlockLinear, _block_linear_rule, _block_linear_sample)
ADD_NORM = Op(AddNorm, _add_norm_rule, _add_norm_sample)
MASK_LENGTHS = Op(MaskLengths, _mask_lengths_rule, lambda r: Case([r.integers(2, size=(3, 9))]))
GROUP_ATTENTION = Op(GroupAttention, _group_attention_rule, _group_attention_sample)
SHARED_ATTENTION = Op(SharedAttention, _shared_attention_rule, _shared_attention_sample)
