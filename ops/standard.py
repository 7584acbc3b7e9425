"""The shape rules and the reach of the few standard ops that the builder and the passes write.

ONNX's own inference cannot tell two named sizes apart, and is too slow to run after every pass.
"""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, NamedTuple

import onnx_ir as ir

from lowering.ops.record import Dimension, Type, require
from lowering.ops.traits import EVERY_TOKEN, PER_TOKEN, Reach


def type_of(value: ir.Value | None) -> Type:
    assert value is not None
    assert value.dtype is not None
    assert value.shape is not None
    return Type(value.dtype, tuple(d if isinstance(d, int) else str(d.value) for d in value.shape))


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def integers(value: ir.Value | None) -> list[int] | None:
    """A constant's values, or None if it is computed."""
    if value is None or value.const_value is None:
        return None
    return [int(number) for number in value.const_value.numpy().flat]


def _broadcast(node: ir.Node) -> Type:
    a, b = map(type_of, node.inputs)
    pairs = list(zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))[::-1]
    require(
        a.dtype == b.dtype and all(m == n or 1 in (m, n) for m, n in pairs), "operands that fit"
    )
    return Type(a.dtype, tuple(n if m == 1 else m for m, n in pairs))


def _reshape(node: ir.Node) -> Type:
    """Only the channels of [batch, tokens, ...] are ever regrouped."""
    x, target = type_of(node.inputs[0]), integers(node.inputs[1]) or []
    require(target[:2] == [0, 0], "the batch and the tokens left as they are")
    require(math.prod(target[2:]) == math.prod(map(int, x.shape[2:])), "as many channels as before")
    return Type(x.dtype, (*x.shape[:2], *target[2:]))


def _reduce_sum(node: ir.Node) -> Type:
    x, axes = type_of(node.inputs[0]), integers(node.inputs[1]) or []
    summed = {axis % len(x.shape) for axis in axes}
    kept: list[Dimension] = [1] if node.attributes.get_int("keepdims", 1) else []
    sizes = [kept if axis in summed else [size] for axis, size in enumerate(x.shape)]
    return Type(x.dtype, tuple(size for group in sizes for size in group))


def _gather(node: ir.Node) -> Type:
    x, channels = map(type_of, node.inputs)
    picks_channels = node.attributes.get_int("axis") == len(x.shape) - 1
    require(picks_channels and len(channels.shape) == 1, "a list of channels")
    return x.with_width(channels.width)


def _sum_reach(node: ir.Node) -> Reach:
    rank = len(type_of(node.inputs[0]).shape)
    over_tokens = 1 in {axis % rank for axis in integers(node.inputs[1]) or []}
    return EVERY_TOKEN if over_tokens else PER_TOKEN


def _cast(node: ir.Node) -> Type:
    return Type(ir.DataType(node.attributes["to"].value), type_of(node.inputs[0]).shape)


def _per_token(node: ir.Node) -> Reach:
    return PER_TOKEN


class StandardOp(NamedTuple):
    rule: Callable[[ir.Node], Type]
    reach: Callable[[ir.Node], Reach]


STANDARD_OPS = {
    "Add": StandardOp(_broadcast, _per_token),
    "Sub": StandardOp(_broadcast, _per_token),
    "Mul": StandardOp(_broadcast, _per_token),
    "Max": StandardOp(_broadcast, _per_token),
    "Cast": StandardOp(_cast, _per_token),
    "Sigmoid": StandardOp(lambda node: type_of(node.inputs[0]), _per_token),
    "Gather": StandardOp(_gather, _per_token),
    "Reshape": StandardOp(_reshape, _per_token),
    "ReduceSum": StandardOp(_reduce_sum, _sum_reach),
}
