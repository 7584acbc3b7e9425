"""Appending to a cache of keys and values, and attending to one that is updated in place."""

from numpy.random import Generator

from lowering.ops.model.attention import ATTENTION
from lowering.ops.record import CPU, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import normal, size
from lowering.ops.traits import (
    EVERY_TOKEN,
    Window,
    attention_cost,
    free,
)


def CachedAttention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_keys: Tensor,
    past_values: Tensor,
    mask: Tensor,
    window: int,
    cap: float = 0.0,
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
        cap=cap,
    )

    newest = total - 1 - op.Mod(total - 1 - slots, slot_count)
    kept_at = op.Where(newest < past, slots, newest - past + slot_count)
    return attended, op.Gather(keys, kept_at, axis=2), op.Gather(values, kept_at, axis=2)


def _cached_attention_rule(
    query: Type,
    key: Type,
    value: Type,
    past_keys: Type,
    past_values: Type,
    mask: Type,
    window: int,
    cap: float = 0,
) -> list[Type]:
    require(key == value, "the new keys and values are alike")
    _append_heads_rule(past_keys, key)
    ATTENTION.rule(query, past_keys, past_values, mask, window)
    return [query, past_keys, past_values]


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


def _cached_attention_sample(random: Generator) -> Case:
    case = ATTENTION.sample(random)
    query, keys, values, mask = case.inputs
    (batch, heads, _, head_width), tokens = keys.shape, query.shape[1]
    if random.random() < 0.3:  # trimming leaves more new keys than queries
        tokens = min(tokens + size(random, 150), mask.shape[1])
    key, value = normal(random, 2, batch, tokens, heads * head_width)
    slots = int(case.attributes["window"] or mask.shape[1]) + size(random, 20) - 1
    return Case(
        [query, key, value, keys[:, :, :slots], values[:, :, :slots], mask], case.attributes
    )


def _append_heads_sample(random: Generator) -> Case:
    _, key, _, past_keys, _, _ = _cached_attention_sample(random).inputs
    return Case([past_keys, key])


APPEND_HEADS = Op(
    AppendHeads,
    _append_heads_rule,
    _append_heads_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
)
CACHED_ATTENTION = Op(
    CachedAttention,
    _cached_attention_rule,
    _cached_attention_sample,
    version=1,
    reach=Window(("key", "value")),
    matrices=(),
    cost=attention_cost,
    kernels=CPU,
)
