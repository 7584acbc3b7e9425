"""Paged attention whose pools hold bytes, so that a step reads half as much.

A pool of codes is int8 [pages, heads, slots in a page, head_width + 1]. A row's last byte is the
place of its step in STEPS, less 128. Keys are first mixed by a Hadamard transform, since a few of
their channels are far larger than the rest. Queries are mixed too, so no score changes.

A padded batch's caches are the caller's, and stay in float16. So these ops take both kinds of
cache, and use the codes when there are packed sequences.
"""

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from numpy.typing import NDArray
from onnx import TensorProto

from lowering.ops.cpu.paged_attention import CACHED_PAGED_ATTENTION, PAGED_ATTENTION
from lowering.ops.record import CPU, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import activations, normal
from lowering.ops.traits import PER_TOKEN, Window, attention_cost, free
from lowering.weights.rotated import SPANS

HEAD_WIDTHS = SPANS
# Four to each power of two. A row that no step can hold gets the last.
STEPS = [(1 + place % 4 / 4) * 2.0 ** (place // 4 - 32) for place in range(255)] + [float("nan")]


def no_codes(cache: Type) -> NDArray[np.int8]:
    """Give the empty pool that goes with a float16 cache."""
    return np.zeros((0, int(cache.shape[1]), 0, cache.width + 1), np.int8)


def ToCodes(x: Tensor, head_width: Tensor) -> Tensor:
    """Round each head of [1, tokens, width], and put its step's place after it, all as floats."""
    rows = op.Reshape(x, op.Concat([-1], head_width, axis=0))
    wanted = op.ReduceMax(op.Abs(rows), [1]) / 127.0
    steps = op.Constant(value_floats=STEPS)
    place = op.ReduceSum(op.Cast(steps < wanted, to=TensorProto.INT64), [1])
    codes = op.Round(rows / op.Gather(steps, place))
    joined = op.Concat(codes, op.Cast(place - 128, to=TensorProto.FLOAT), axis=1)
    width = op.Shape(x, start=2) / head_width * (head_width + 1)
    return op.Reshape(joined, op.Concat(op.Shape(x, end=2), width, axis=0), allowzero=1)


def FromCodes(codes: Tensor, head_width: Tensor) -> Tensor:
    """Give the values of a pool, or of what ToCodes gave."""
    rows = op.Cast(op.Reshape(codes, op.Concat([-1], head_width + 1, axis=0)), to=TensorProto.FLOAT)
    place = op.Cast(op.Slice(rows, head_width, head_width + 1, [1]), to=TensorProto.INT64) + 128
    steps = op.Gather(op.Constant(value_floats=STEPS), place)
    width = op.Shape(codes, start=-1) / (head_width + 1) * head_width
    shape = op.Concat(op.Shape(codes, end=-1), width, axis=0)
    return op.Reshape(op.Slice(rows, [0], head_width, [1]) * steps, shape, allowzero=1)


def RoundedAttention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    sequences: Tensor,
    pages: Tensor,
    key_codes: Tensor,
    value_codes: Tensor,
    window: int,
    cap: float = 0.0,
) -> Tensor:
    """Apply PagedAttention, to the codes if there are sequences."""
    if op.Size(sequences) == 0:
        attended = own.Attention(query, keys, values, mask, window=window, cap=cap)
    else:
        width = op.Shape(keys, start=3)
        attended = own.PagedAttention(
            own.Hadamard(query, width),
            own.FromCodes(key_codes, width),
            own.FromCodes(value_codes, width),
            mask,
            sequences,
            pages,
            window=window,
            cap=cap,
        )
    return attended


def CachedRoundedAttention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_keys: Tensor,
    past_values: Tensor,
    mask: Tensor,
    sequences: Tensor,
    key_sequences: Tensor,
    pages: Tensor,
    past_key_codes: Tensor,
    past_value_codes: Tensor,
    window: int,
    spare_slots: int,
    cap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Apply CachedPagedAttention, to the codes if there are sequences."""
    if op.Size(sequences) == 0:
        attended, keys, values = own.CachedAttention(
            query, key, value, past_keys, past_values, mask, window=window, cap=cap
        )
        key_codes, value_codes = op.Identity(past_key_codes), op.Identity(past_value_codes)
    else:
        keys, values = op.Identity(past_keys), op.Identity(past_values)
        width = op.Shape(past_keys, start=3)
        new_keys, new_values = (
            own.ToCodes(own.Hadamard(key, width), width),
            own.ToCodes(value, width),
        )
        attended, _keys, _values = own.CachedPagedAttention(
            own.Hadamard(query, width),
            own.FromCodes(new_keys, width),
            own.FromCodes(new_values, width),
            own.FromCodes(past_key_codes, width),
            own.FromCodes(past_value_codes, width),
            mask,
            sequences,
            key_sequences,
            pages,
            window=window,
            cap=cap,
            spare_slots=spare_slots,
        )
        # Rounding those caches again could move a code. So this appends the codes themselves.
        _attended, key_codes, value_codes = own.CachedPagedAttention(
            new_keys,
            new_keys,
            new_values,
            past_key_codes,
            past_value_codes,
            mask,
            key_sequences,
            key_sequences,
            pages,
            window=window,
            cap=cap,
            spare_slots=spare_slots,
        )
    return attended, keys, values, key_codes, value_codes


def _require_codes(cache: Type, *pools: Type) -> None:
    require(cache.dtype == ir.DataType.FLOAT16, "a float16 cache")
    require(cache.width in HEAD_WIDTHS, "a head width that can be mixed")
    for pool in pools:
        require(pool.dtype == ir.DataType.INT8, "pools of bytes")
        require(pool.shape[1::2] == (cache.shape[1], cache.width + 1), "a step after each head")


def _rounded_rule(*types: Type, **attributes: float) -> Type | list[Type]:
    _require_codes(types[1], *types[-2:])
    return PAGED_ATTENTION.rule(*types[:-2], **attributes)


def _cached_rounded_rule(*types: Type, **attributes: int) -> list[Type]:
    CACHED_PAGED_ATTENTION.rule(*types[:-2], **attributes)
    _require_codes(types[3], *types[-2:])
    return [types[0], *types[3:5], *types[-2:]]


def _rounded_sample(random: Generator, paged: Op) -> Case:
    """Draw a case of the paged op, with heads that can be mixed and with pools of codes."""
    case, width = paged.sample(random), random.choice(HEAD_WIDTHS).item()
    caches = [array for array in case.inputs if array.ndim == 4]
    *shape, drawn_width = caches[0].shape
    packed = case.inputs[-1].size > 0

    def redrawn(array: NDArray[np.generic]) -> NDArray[np.generic]:
        if array.ndim < 3:
            return array
        # Sums of such values are exact, so a kernel's order of mixing cannot move a code.
        values = normal(random, *array.shape[:-1], array.shape[-1] // drawn_width * width)
        values[:] = np.round(values * 256) / 256
        return values if array.ndim == 3 else values[: 0 if packed else None].astype(np.float16)

    codes = random.integers(-127, 128, (2, *shape, width + 1), np.int8)
    codes[..., -1] = random.integers(-30, -23, codes.shape[:-1])  # values near 1
    return Case([*map(redrawn, case.inputs), *codes[:, : None if packed else 0]], case.attributes)


def _to_codes_sample(random: Generator) -> Case:
    return Case([activations(random, 96), np.array([32])])


def _by_head_rule(x: Type, head_width: Type) -> Type:
    return Type(ir.DataType.FLOAT, (*x.shape[:-1], "heads_width"))


TO_CODES = Op(
    ToCodes, _by_head_rule, _to_codes_sample, version=1, reach=PER_TOKEN, matrices=(), cost=free
)
FROM_CODES = Op(
    FromCodes,
    _by_head_rule,
    lambda random: Case([np.round(activations(random, 66)), np.array([32])]),
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=free,
)
ROUNDED_ATTENTION = Op(
    RoundedAttention,
    _rounded_rule,
    lambda random: _rounded_sample(random, PAGED_ATTENTION),
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=attention_cost,
    kernels=CPU,
)
CACHED_ROUNDED_ATTENTION = Op(
    CachedRoundedAttention,
    _cached_rounded_rule,
    lambda random: _rounded_sample(random, CACHED_PAGED_ATTENTION),
    version=1,
    reach=Window(("key", "value")),
    matrices=(),
    cost=attention_cost,
    kernels=CPU,
)
