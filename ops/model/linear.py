"""Ops on a weight matrix as a checkpoint holds it: [out, in], in any float type."""

import onnx_ir as ir
from numpy.random import Generator
from onnx import TensorProto

from lowering.ops.record import Case, Op, Tensor, Type, op, require
from lowering.ops.samples import activations, matrix, size
from lowering.ops.traits import (
    PER_TOKEN,
    Cost,
    free,
)


def Linear(x: Tensor, weight: Tensor) -> Tensor:
    rows = op.Gemm(op.Flatten(x, axis=2), op.Cast(weight, to=TensorProto.FLOAT), transB=1)
    shape = op.Concat(op.Shape(x, end=2), op.Shape(weight, end=1), axis=0)
    return op.Reshape(rows, shape, allowzero=1)


def LinearGradient(d: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    d_rows = op.Flatten(d, axis=2)
    d_weight = op.Gemm(d_rows, op.Flatten(x, axis=2), transA=1)
    return op.MatMul(d, op.Cast(weight, to=TensorProto.FLOAT)), d_weight


def _linear_rule(x: Type, weight: Type) -> Type:
    require(len(x.shape) == 3 and weight.shape[1:] == (x.width,), "weight is [out, x's width]")
    return x.with_width(int(weight.shape[0]))


def _linear_sample(random: Generator) -> Case:
    inputs = size(random, 700)
    return Case([activations(random, inputs, 300), matrix(random, size(random, 200), inputs)])


def Embedding(ids: Tensor, table: Tensor) -> Tensor:
    return op.Cast(op.Gather(table, ids), to=TensorProto.FLOAT)


def EmbeddingGradient(d: Tensor, ids: Tensor, table: Tensor) -> Tensor:
    """Each token adds to its row of the table."""
    d_rows = op.Flatten(d, axis=2)
    places = op.Expand(op.Reshape(ids, [-1, 1]), op.Shape(d_rows))
    zeros = op.ConstantOfShape(op.Concat(op.Shape(table, end=1), op.Shape(d, start=2), axis=0))
    return op.ScatterElements(zeros, places, d_rows, reduction="add")


def _embedding_rule(ids: Type, table: Type) -> Type:
    require(ids.dtype == ir.DataType.INT64 and len(table.shape) == 2, "ids pick a matrix's rows")
    return Type(ir.DataType.FLOAT, (*ids.shape, table.width))


def _embedding_sample(random: Generator) -> Case:
    vocabulary = size(random, 200)
    ids = random.integers(vocabulary, size=(size(random, 3), size(random, 40)))
    return Case([ids, matrix(random, vocabulary, size(random, 300))])


LINEAR = Op(
    Linear,
    _linear_rule,
    _linear_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=("weight",),
    cost=lambda x, weight: Cost(2 * x.width * weight.shape[0]),
    gradient=LinearGradient,
)
EMBEDDING = Op(
    Embedding,
    _embedding_rule,
    _embedding_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=("table",),
    cost=free,
    gradient=EmbeddingGradient,
)
