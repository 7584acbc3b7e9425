"""Ops whose bodies are onnxruntime's GroupQueryAttention, and what feeds it."""

import numpy as np
from numpy.random import Generator
from onnx import TensorProto

from lowering.ops.model.rowwise import ROTARY
from lowering.ops.onnxruntime.products import microsoft
from lowering.ops.record import CUDA, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import activations, normal, size
from lowering.ops.traits import (
    EVERY_TOKEN,
    PER_TOKEN,
    Cost,
    attention_cost,
    free,
    total,
)

# GroupQueryAttention fails at run time on a head width that is no multiple of these.
HEAD_WIDTH_STEP, ROTARY_HEAD_WIDTH_STEP = 8, 16
WIDEST_CUDA_HEAD = 128
"""Of those that our own CUDA attention takes."""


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
    cap: float = 0.0,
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
        softcap=cap,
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


def FloatGroupAttention(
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
    """GroupAttention, for our kernel: the CUDA provider has its own only in 16 bits."""
    attended, keys, values = own.GroupAttention(
        query,
        key,
        value,
        past_keys,
        past_values,
        last,
        columns,
        query_heads=query_heads,
        heads=heads,
        window=window,
    )
    return attended, keys, values


def _float_group_attention_sample(random: Generator) -> Case:
    """A first run, one row's next chunk, or a step of rows that differ in length."""
    case = _group_attention_sample(random)
    kind = random.choice(["first", "chunk", "step"])
    rows, new = (1 if kind == one else None for one in ("chunk", "step"))
    query, key, value = (x[:rows, :new] for x in case.inputs[:3])
    (batch, tokens, _), (_, heads, _, head_width) = query.shape, case.inputs[3].shape
    pasts = np.array([0 if kind == "first" else size(random, 300) for _ in range(batch)])
    columns = pasts.max() + tokens
    caches = normal(random, 2, batch, heads, columns + size(random, 9) - 1, head_width)
    caches *= np.arange(caches.shape[3])[:, None] < pasts[:, None, None, None]
    lengths = (pasts + tokens - 1).astype(np.int32), np.array(columns, np.int32)
    window = size(random, 200) if random.random() < 0.5 else -1
    return Case([query, key, value, *caches, *lengths], {**case.attributes, "window": window})


def SharedAttention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    last: Tensor,
    columns: Tensor,
    query_heads: int,
    heads: int,
    window: int = -1,
    cap: float = 0.0,
) -> Tensor:
    """Attend to a cache that another node has filled, by appending no keys to it."""
    nothing = op.Slice(
        query, [0, 0], op.Concat([0], op.Shape(keys, start=3) * heads, axis=0), [1, 2]
    )
    # onnxruntime 1.30 crashes unless it can copy the cache out, so it gets only the part in use.
    end = op.Unsqueeze(op.Cast(columns, to=TensorProto.INT64), [0])
    attended, _keys, _values = microsoft.GroupQueryAttention(
        query,
        nothing,
        nothing,
        op.Slice(keys, [0], end, [2]),
        op.Slice(values, [0], end, [2]),
        last,
        columns,
        num_heads=query_heads,
        kv_num_heads=heads,
        local_window_size=window,
        softcap=cap,
    )
    return attended


def _shared_attention_rule(query: Type, keys: Type, values: Type, *_: Type, **counts: int) -> Type:
    require(keys == values and query.width == counts["query_heads"] * keys.width, "whole heads")
    return query


def _shared_attention_sample(random: Generator) -> Case:
    case = _group_attention_sample(random)
    counts = {name: case.attributes[name] for name in ("query_heads", "heads")}
    return Case([case.inputs[0], *case.inputs[3:]], counts)


def RotaryGroupAttention(
    joined: Tensor,
    past_keys: Tensor,
    past_values: Tensor,
    last: Tensor,
    columns: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_heads: int,
    heads: int,
    window: int,
    cap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """GroupAttention on query, key and value side by side, the first two not yet rotated."""
    attended, keys, values = microsoft.GroupQueryAttention(
        joined,
        None,
        None,
        past_keys,
        past_values,
        last,
        columns,
        cos,
        sin,
        num_heads=query_heads,
        kv_num_heads=heads,
        local_window_size=window,
        softcap=cap,
        do_rotary=1,
    )
    return attended, keys, values


def _rotary_group_attention_rule(
    joined: Type, keys: Type, values: Type, *_: Type, **counts: int
) -> list[Type]:
    require(keys == values and keys.width % ROTARY_HEAD_WIDTH_STEP == 0, "whole heads")
    require(joined.width == (counts["query_heads"] + 2 * counts["heads"]) * keys.width, "all heads")
    return [joined.with_width(counts["query_heads"] * keys.width), keys, values]


def _rotary_group_attention_cost(
    joined: Type, keys: Type, *_: Type, query_heads: int, heads: int, window: int, cap: float = 0
) -> Cost:
    query, turned = (joined.with_width(n * keys.width) for n in (query_heads, query_heads + heads))
    return total([attention_cost(query, window=window), ROTARY.cost(turned)])


def _rotary_group_attention_sample(random: Generator) -> Case:
    case = _group_attention_sample(random)
    # Twice the channels make each head's width a multiple of 16.
    query, key, value, *past = (np.tile(x, 2) for x in case.inputs[:5])
    angles = normal(random, past[0].shape[2], past[0].shape[3] // 2)
    joined = np.concatenate([query, key, value], axis=2)
    return Case([joined, *past, *case.inputs[5:], np.cos(angles), np.sin(angles)], case.attributes)


def WholeRotaryTable(frequencies: Tensor, amplitude: float, length: int) -> tuple[Tensor, Tensor]:
    """[length, pairs] each. onnxruntime works them out once, as it loads the model."""
    positions = op.Unsqueeze(op.Range(op.Constant(value_int=0), length, 1), [0])
    cos, sin = own.RotaryTable(positions, frequencies, amplitude=amplitude)
    return op.Squeeze(cos, [0]), op.Squeeze(sin, [0])


def _whole_rotary_table_rule(frequencies: Type, amplitude: float, length: int) -> list[Type]:
    return 2 * [Type(frequencies.dtype, (length, frequencies.width))]


def _whole_rotary_table_sample(random: Generator) -> Case:
    return Case([normal(random, size(random, 70))], {"amplitude": 1.5, "length": size(random, 99)})


def Join(query: Tensor, key: Tensor, value: Tensor, axis: int) -> Tensor:
    return op.Concat(query, key, value, axis=axis)


def _join_rule(*parts: Type, axis: int) -> Type:
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    others = {(part.dtype, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(others) == 1, "parts that differ only along the axis")
    return Type(parts[0].dtype, (*before, sum(int(part.shape[axis]) for part in parts), *after))


GROUP_ATTENTION = Op(
    GroupAttention,
    _group_attention_rule,
    _group_attention_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=attention_cost,
)
FLOAT_GROUP_ATTENTION = Op(
    FloatGroupAttention,
    _group_attention_rule,
    _float_group_attention_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=attention_cost,
    kernels=CUDA,
)
SHARED_ATTENTION = Op(
    SharedAttention,
    _shared_attention_rule,
    _shared_attention_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=attention_cost,
)
ROTARY_GROUP_ATTENTION = Op(
    RotaryGroupAttention,
    _rotary_group_attention_rule,
    _rotary_group_attention_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=_rotary_group_attention_cost,
)
WHOLE_ROTARY_TABLE = Op(
    WholeRotaryTable,
    _whole_rotary_table_rule,
    _whole_rotary_table_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=free,
)
JOIN = Op(
    Join,
    _join_rule,
    lambda random: Case(list(normal(random, 3, 4, 5)), {"axis": 1}),
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=free,
)
