"""Ops that treat each token by itself: norms, rotations and gated units."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from lowering.ops.record import CPU, CUDA, Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import activations, normal, size
from lowering.ops.traits import (
    PER_TOKEN,
    per_channel,
)


def RMSNorm(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    """Normalize each run of len(scale) channels: the whole token, or each of its heads."""
    runs = op.Reshape(x, op.Concat([-1], op.Shape(scale), axis=0))
    normalized = op.RMSNormalization(runs, scale, epsilon=epsilon)
    return op.Reshape(normalized, op.Shape(x), allowzero=1)


def RMSNormGradient(d: Tensor, x: Tensor, scale: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    d_runs = op.Reshape(d, op.Concat([-1], op.Shape(scale), axis=0))
    runs = op.Reshape(x, op.Shape(d_runs))
    shrink = op.Reciprocal(op.Sqrt(op.ReduceMean(runs * runs, [1]) + epsilon))
    unit, d_unit = runs * shrink, d_runs * scale
    d_x = (d_unit - unit * op.ReduceMean(d_unit * unit, [1])) * shrink
    return op.Reshape(d_x, op.Shape(d)), op.ReduceSum(d_runs * unit, [0], keepdims=0)


def _rms_norm_rule(x: Type, scale: Type, epsilon: float) -> Type:
    require(len(scale.shape) == 1 and x.width % scale.width == 0, "the scale divides the width")
    return x


def _rms_norm_sample(random: Generator) -> Case:
    width = size(random, 300)
    x = activations(random, size(random, 4) * width)
    return Case([x, normal(random, width)], {"epsilon": 10.0 ** -random.uniform(0, 6)})


def Rotary(x: Tensor, cos: Tensor, sin: Tensor, head_count: int) -> Tensor:
    """Turn channel i of each head with channel i + head_width / 2."""
    return op.RotaryEmbedding(x, cos, sin, num_heads=head_count)


def RotaryGradient(d: Tensor, x: Tensor, cos: Tensor, sin: Tensor, head_count: int) -> Tensor:
    """A rotation's transpose turns the other way."""
    return op.RotaryEmbedding(d, cos, op.Neg(sin), num_heads=head_count)


def _rotary_rule(x: Type, cos: Type, sin: Type, head_count: int) -> Type:
    require(
        cos == sin and x == cos.with_width(2 * head_count * cos.width), "an angle for each pair"
    )
    return x


def _rotary_sample(random: Generator) -> Case:
    heads, pairs = size(random, 9), size(random, 70)
    x = activations(random, 2 * heads * pairs)
    angles = 3 * normal(random, *x.shape[:2], pairs)
    return Case([x, np.cos(angles), np.sin(angles)], {"head_count": heads})


def PartialRotary(x: Tensor, cos: Tensor, sin: Tensor, head_count: int, turned: int) -> Tensor:
    """Apply Rotary to the first `turned` channels of each head, and keep the rest."""
    return op.RotaryEmbedding(x, cos, sin, num_heads=head_count, rotary_embedding_dim=turned)


def PartialRotaryGradient(
    d: Tensor, x: Tensor, cos: Tensor, sin: Tensor, head_count: int, turned: int
) -> Tensor:
    return own.PartialRotary(d, cos, op.Neg(sin), head_count=head_count, turned=turned)


def _partial_rotary_rule(x: Type, cos: Type, sin: Type, head_count: int, turned: int) -> Type:
    require(x.width % (2 * head_count) == 0 and turned <= x.width // head_count, "whole heads")
    _rotary_rule(x.with_width(head_count * turned), cos, sin, head_count)
    return x


def _partial_rotary_sample(random: Generator) -> Case:
    case = _rotary_sample(random)
    x, cos, sin = case.inputs
    pairs = size(random, cos.shape[2])
    return Case([x, cos[..., :pairs], sin[..., :pairs]], {**case.attributes, "turned": 2 * pairs})


def SwiGLU(gate: Tensor, up: Tensor) -> Tensor:
    return gate * op.Sigmoid(gate) * up


def SwiGLUGradient(d: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    share = op.Sigmoid(op.Reshape(gate, op.Shape(d)))
    d_shared = d * share
    d_up = d_shared * gate
    return (d_shared + d_up * (1.0 - share)) * up, d_up


def GeGLU(gate: Tensor, up: Tensor) -> Tensor:
    return op.Gelu(gate, approximate="tanh") * up


def GeGLUGradient(d: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """That form of GELU is x * sigmoid(a * x + b * x³)."""
    x = op.Reshape(gate, op.Shape(d))
    cubic = 0.0713548163 * x * x
    share = op.Sigmoid(x * (1.59576912 + cubic))
    d_up = d * share * x
    return (d * share + d_up * (1.0 - share) * (1.59576912 + 3.0 * cubic)) * up, d_up


def _swiglu_rule(gate: Type, up: Type) -> Type:
    require(gate == up, "gate and up are alike")
    return gate


def _swiglu_sample(random: Generator) -> Case:
    gate = 4 * activations(random, size(random, 300))
    return Case([gate, normal(random, *gate.shape)])


RMS_NORM = Op(
    RMSNorm,
    _rms_norm_rule,
    _rms_norm_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=per_channel(4),
    kernels=CPU,
    gradient=RMSNormGradient,
)
ROTARY = Op(
    Rotary,
    _rotary_rule,
    _rotary_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=per_channel(3),
    kernels=CPU | CUDA,
    gradient=RotaryGradient,
)
SWIGLU = Op(
    SwiGLU,
    _swiglu_rule,
    _swiglu_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=per_channel(3),
    kernels=CPU,
    gradient=SwiGLUGradient,
)
GEGLU = replace(SWIGLU, body=GeGLU, gradient=GeGLUGradient)
PARTIAL_ROTARY = replace(
    ROTARY,
    body=PartialRotary,
    rule=_partial_rotary_rule,
    sample=_partial_rotary_sample,
    kernels=CPU,
    gradient=PartialRotaryGradient,
)
