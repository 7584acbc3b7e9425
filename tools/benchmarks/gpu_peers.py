"""A later loop's decoding step, composed in PyTorch: two fused attentions, a gate and a blend.

Its caches are exactly as long as what it attends to, so it needs no mask, and it is told the ring's
slot. Like our kernel it runs on one stream.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import config as autograd_settings
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import ProfilerActivity, profile

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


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


@contextmanager
def composition(backend: str, compiled: bool) -> Iterator[Callable[[Attend, Step, int], Tensor]]:
    compiler: Any = torch.compiler
    compiler.reset()
    # That cache ignores the backend, so every compiled peer would run the first one's code.
    with autograd_settings.patch(enable_autograd_cache=False), sdpa_kernel(BACKENDS[backend]):
        yield torch.compile(composed, dynamic=False) if compiled else composed


def backends_run_by(call: Callable[[], Any]) -> set[str]:
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        call()
    names = " ".join(event.key for event in trace.key_averages())
    return {backend for backend in BACKENDS if f"_scaled_dot_product_{backend}_" in names}
