"""Ops whose bodies are onnxruntime's fused products and norms. They are always inlined."""

from typing import Any

from numpy.random import Generator
from onnxscript.values import Opset

from lowering.ops.cpu.quantized_panels import sample_rows
from lowering.ops.model.linear import LINEAR
from lowering.ops.onnxruntime.nbits import stored_bits, to_nbits
from lowering.ops.record import Case, Op, Tensor, Type, op, require
from lowering.ops.samples import activations, normal, size
from lowering.ops.traits import (
    PER_TOKEN,
    Cost,
    per_channel,
)

microsoft: Any = Opset("com.microsoft", 1)


def ContribLinear(x: Tensor, weight: Tensor) -> Tensor:
    return microsoft.FusedMatMul(x, op.CastLike(weight, x), transB=1)


def NBitsLinear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    inputs: int,
    outputs: int,
    bits: int,
    group: int,
    accuracy: int,
) -> Tensor:
    """Without offsets. An accuracy level of 4 rounds x to bytes in each group, and 0 leaves it."""
    return microsoft.MatMulNBits(
        x, codes, scales, K=inputs, N=outputs, bits=bits, block_size=group, accuracy_level=accuracy
    )


def _nbits_linear_rule(
    x: Type,
    codes: Type,
    scales: Type,
    inputs: int,
    outputs: int,
    bits: int,
    group: int,
    accuracy: int,
) -> Type:
    require(x.width == inputs and scales.shape == (outputs, inputs // group), "a scale a group")
    require(codes.shape == (*scales.shape, group * bits // 8), "codes that fill the groups")
    return x.with_width(outputs)


def _nbits_linear_sample(random: Generator) -> Case:
    rows = sample_rows(random)
    (outputs, inputs), layout = rows.codes.shape, rows.layout
    sizes = {
        "inputs": inputs,
        "outputs": outputs,
        "bits": stored_bits(layout),
        "group": layout.group,
        "accuracy": 4,
    }
    return Case([activations(random, inputs), *to_nbits(rows)[:2]], sizes)


def AddNorm(a: Tensor, b: Tensor, scale: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The RMSNorm of a + b, and that sum."""
    normalized, _mean, _spread, total = microsoft.SkipSimplifiedLayerNormalization(
        a, b, scale, epsilon=epsilon
    )
    return normalized, total


def _add_norm_rule(a: Type, b: Type, scale: Type, epsilon: float) -> list[Type]:
    require(
        a == b and scale.shape == (a.width,), "addends that are alike, and a scale for each channel"
    )
    return [a, a]


def _add_norm_sample(random: Generator) -> Case:
    a = activations(random, size(random, 300))
    return Case([a, normal(random, *a.shape), normal(random, a.shape[2])], {"epsilon": 1e-5})


CONTRIB_LINEAR = Op(
    ContribLinear,
    LINEAR.rule,
    LINEAR.sample,
    version=1,
    reach=PER_TOKEN,
    matrices=("weight",),
    cost=LINEAR.cost,
)
NBITS_LINEAR = Op(
    NBitsLinear,
    _nbits_linear_rule,
    _nbits_linear_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=("codes",),
    cost=lambda *_, inputs, outputs, **__: Cost(2 * inputs * outputs),
)
ADD_NORM = Op(
    AddNorm,
    _add_norm_rule,
    _add_norm_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=per_channel(5),
)
