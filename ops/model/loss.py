"""The loss that training lowers."""

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from onnx import TensorProto

from lowering.ops.record import Case, Op, Tensor, Type, op, require
from lowering.ops.samples import activations, size
from lowering.ops.traits import (
    EVERY_TOKEN,
    per_channel,
)


def CrossEntropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean of -log softmax(logits)[target], over the targets that are not negative."""
    places = op.Unsqueeze(op.Max(targets, 0), [2])
    counted = op.Unsqueeze(op.Cast(targets >= 0, to=TensorProto.FLOAT), [2])
    picked = op.GatherElements(op.LogSoftmax(logits), places, axis=2)
    return op.Neg(op.ReduceSum(picked * counted, keepdims=0) / op.ReduceSum(counted, keepdims=0))


def CrossEntropyGradient(d: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    places = op.Unsqueeze(op.Max(targets, 0), [2])
    counted = op.Unsqueeze(op.Cast(targets >= 0, to=TensorProto.FLOAT), [2])
    shares = counted * d / op.ReduceSum(counted)
    return op.ScatterElements(
        op.Softmax(logits) * shares, places, op.Neg(shares), axis=2, reduction="add"
    )


def _cross_entropy_rule(logits: Type, targets: Type) -> Type:
    require(targets == Type(ir.DataType.INT64, logits.shape[:-1]), "a target for each token")
    return Type(logits.dtype, ())


def _cross_entropy_sample(random: Generator) -> Case:
    logits = 3 * activations(random, size(random, 300))
    targets = random.integers(logits.shape[2], size=logits.shape[:2])
    targets.flat[1:] = np.where(random.random(targets.size - 1) < 0.3, -100, targets.flat[1:])
    return Case([logits, targets])


CROSS_ENTROPY = Op(
    CrossEntropy,
    _cross_entropy_rule,
    _cross_entropy_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=per_channel(3),
    gradient=CrossEntropyGradient,
)
