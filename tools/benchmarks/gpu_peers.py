"""A later loop's decoding step, composed in PyTorch: two fused attentions, a gate and a blend.

Its caches are exactly as long as what it attends to, so it needs no mask, and it is told the ring's
slot. Like our kernel it runs on one stream.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class Step(NamedTuple):
    """LoopAttention's inputs for one token, with full caches."""

    query: Tensor
    key: Tensor
    value: Tensor
    keys: Tensor
    values: Tensor
    last: Tensor
    first_keys: Tensor
    first_values: Tensor
    gate_weight: Tensor
    gate_bias: Tensor


Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""[batch, query heads, 1, head_width], keys and values -> the same shape as the first."""


def by_heads(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return scaled_dot_product_attention(query, keys, values, enable_gqa=True)


def by_groups(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """A group's heads pass for tokens, so that each key is read once."""
    grouped = query.view(*keys.shape[:2], -1, keys.shape[3])
    return scaled_dot_product_attention(grouped, keys, values).reshape(query.shape)


def composed(attend: Attend, step: Step, slot: int) -> Tensor:
    batch, heads, _, head_width = step.keys.shape
    step.keys[:, :, slot] = step.key.view(batch, heads, head_width)
    step.values[:, :, slot] = step.value.view(batch, heads, head_width)
    query = step.query.view(batch, -1, 1, head_width)
    everything = attend(query, step.first_keys, step.first_values)
    nearby = attend(query, step.keys, step.values)
    dots = (query.float() * step.gate_weight[:, None]).sum(3, keepdim=True)
    gate = torch.sigmoid(dots + step.gate_bias[:, None, None])
    return (gate * everything + (1 - gate) * nearby).to(query.dtype).reshape(step.query.shape)
