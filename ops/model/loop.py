"""The loop's two ops. Their activations are [batch, tokens, heads * head_width]."""

from numpy.random import Generator

from lowering.ops.record import CPU, CUDA, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import activations, normal, size
from lowering.ops.traits import (
    PER_TOKEN,
    per_channel,
)


def LoopGate(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """sigmoid(dot(x[h], weight[h]) + bias[h]): one number for each token and head."""
    heads = op.Reshape(x, op.Concat(op.Shape(x, end=2), op.Shape(weight), axis=0), allowzero=1)
    return op.Sigmoid(op.ReduceSum(heads * weight, [3], keepdims=0) + bias)


def LoopGateGradient(
    d: Tensor, x: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    gate = own.LoopGate(x, weight, bias)
    d_dots = d * gate * (1.0 - gate)
    d_heads = op.Unsqueeze(d_dots, [3])
    heads = op.Reshape(x, op.Concat(op.Shape(d), [-1], axis=0))
    return (
        op.Reshape(d_heads * weight, op.Shape(x)),
        op.ReduceSum(d_heads * heads, [0, 1], keepdims=0),
        op.ReduceSum(d_dots, [0, 1], keepdims=0),
    )


def _loop_gate_rule(x: Type, weight: Type, bias: Type) -> Type:
    require(weight.shape == (*bias.shape, weight.width), "weight is [heads, head_width]")
    require(len(x.shape) == 3 and x.width == bias.width * weight.width, "x holds those heads")
    return x.with_width(bias.width)


def _loop_gate_sample(random: Generator) -> Case:
    heads, head_width = size(random, 41), size(random, 130)
    weight = 2 * normal(random, heads, head_width) / head_width**0.5
    return Case([activations(random, heads * head_width), weight, normal(random, heads)])


def GatedResidual(a: Tensor, b: Tensor, gate: Tensor) -> Tensor:
    """gate * a + (1 - gate) * b, head by head."""
    head_width = op.Shape(a, start=2) / op.Shape(gate, start=2)
    by_head = op.Concat(op.Shape(gate), head_width, axis=0)
    share = op.Unsqueeze(gate, [3])
    from_a = share * op.Reshape(a, by_head, allowzero=1)
    from_b = (1.0 - share) * op.Reshape(b, by_head, allowzero=1)
    return op.Reshape(from_a + from_b, op.Shape(a), allowzero=1)


def GatedResidualGradient(
    d: Tensor, a: Tensor, b: Tensor, gate: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    by_head = op.Concat(op.Shape(gate), [-1], axis=0)
    d_a = op.Reshape(op.Reshape(d, by_head) * op.Unsqueeze(gate, [3]), op.Shape(a))
    return d_a, d - d_a, op.ReduceSum(op.Reshape(d * (a - b), by_head), [3], keepdims=0)


def _gated_residual_rule(a: Type, b: Type, gate: Type) -> Type:
    require(a == b and len(a.shape) == 3, "a and b are alike")
    require(gate == a.with_width(gate.width) and a.width % gate.width == 0, "a gate for each head")
    return a


def _gated_residual_sample(random: Generator) -> Case:
    heads = size(random, 41)
    a = activations(random, heads * size(random, 130))
    return Case([a, normal(random, *a.shape), random.random((*a.shape[:2], heads), "float32")])


LOOP_GATE = Op(
    LoopGate,
    _loop_gate_rule,
    _loop_gate_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=per_channel(2),
    kernels=CPU | CUDA,
    gradient=LoopGateGradient,
)
GATED_RESIDUAL = Op(
    GatedResidual,
    _gated_residual_rule,
    _gated_residual_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=per_channel(3),
    kernels=CPU | CUDA,
    gradient=GatedResidualGradient,
)
