"""What each target supports. The pipeline asks these records, and never tests a name."""

from dataclasses import dataclass
from typing import Literal

TargetName = Literal["cpu", "ort", "onnx"]

SPARE_SLOTS = 16
"""A ring holds this many more than its window, so as many tokens can be taken back."""


@dataclass(frozen=True)
class Target:
    own_ops: bool
    """Whether our ops stay in the file, each with its body, for our kernels to run."""
    stock_ops: bool
    """Whether it uses onnxruntime's own fused ops, whose attention takes padding on the right."""
    in_place_cache: bool
    """Caches of a fixed size, and logits only where they are wanted. Otherwise caches grow."""
    rings: bool
    """Whether a window's cache is a ring, and not as long as the context."""
    weight_types: frozenset[str]
    """What its matrix products read without widening it first."""
    every_layout: bool
    """Whether it is as fast on any quantized layout as on the plain 4-bit and 8-bit ones."""


TARGETS: dict[TargetName, Target] = {
    "cpu": Target(
        own_ops=True,
        stock_ops=False,
        in_place_cache=True,
        rings=True,
        weight_types=frozenset({"float32", "float16", "bfloat16", "quantized"}),
        every_layout=True,
    ),
    "ort": Target(
        own_ops=False,
        stock_ops=True,
        in_place_cache=True,
        rings=False,
        weight_types=frozenset({"float32", "quantized"}),
        every_layout=False,
    ),
    "onnx": Target(
        own_ops=False,
        stock_ops=False,
        in_place_cache=False,
        rings=False,
        weight_types=frozenset({"float32", "quantized"}),
        every_layout=False,
    ),
}
