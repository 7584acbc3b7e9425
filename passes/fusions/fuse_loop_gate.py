"""Find sigmoid(sum(heads(x) * weight) + bias), and replace it with LoopGate."""

from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import MatchResult, RewriteRule

from lowering.graph.rewriting import declined, rewrite
from lowering.ops.record import DOMAIN
from lowering.ops.standard import integers, type_of


def fuse_loop_gate(model: ir.Model) -> None:
    rewrite(model, RewriteRule(_pattern, _replacement, _check))


def _pattern(op: Any, x: Any, weight: Any, bias: Any, by_head: Any, axes: Any) -> Any:
    heads = op.Reshape(x, by_head, _outputs=["heads"])
    return op.Sigmoid(op.ReduceSum(heads * weight, axes, keepdims=0) + bias)


def _check(
    _: Any,
    x: ir.Value,
    heads: ir.Value,
    weight: ir.Value,
    bias: ir.Value,
    axes: ir.Value,
    **__: Any,
) -> MatchResult:
    head_shape = type_of(heads).shape[2:]
    if len(type_of(x).shape) != 3 or len(head_shape) != 2:
        return declined("the input is not split into heads")
    if integers(axes) not in ([3], [-1]):
        return declined("the sum does not run along each head")
    if type_of(weight).shape != head_shape or type_of(bias).shape != head_shape[:1]:
        return declined("the heads do not each have a weight and a bias of their own")
    return MatchResult()


def _replacement(op: Any, x: ir.Value, weight: ir.Value, bias: ir.Value, **_: Any) -> Any:
    return op.LoopGate(x, weight, bias, _domain=DOMAIN)
