"""Ops on a weight matrix stored as panels, the layout that the CPU kernels stream.

A panel is 32 rows of the [out, in] matrix, transposed, so the matrix becomes
[ceil(out / 32), in, 32] with zeros after its last row. Every processor reads the same layout.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.random import Generator
from numpy.typing import NDArray
from onnx import TensorProto

from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.ops.record import CPU, Case, Op, Tensor, Type, op, own, require
from lowering.ops.traits import (
    PER_TOKEN,
    Cost,
    free,
)

PANEL_WIDTH = 32


def panel_count(row_count: int) -> int:
    return -(-row_count // PANEL_WIDTH)


def whole_panels(rows: NDArray[Any]) -> NDArray[Any]:
    """The rows, and then zeros up to the end of the last panel."""
    spare = np.zeros((-len(rows) % PANEL_WIDTH, *rows.shape[1:]), rows.dtype)
    return np.concatenate([rows, spare]) if len(spare) else rows


def to_panels(rows: NDArray[Any]) -> NDArray[Any]:
    panels = whole_panels(rows).reshape(-1, PANEL_WIDTH, rows.shape[1])
    return np.ascontiguousarray(panels.swapaxes(1, 2))


def FromPanels(panels: Tensor, row_count: int) -> Tensor:
    rows = op.Flatten(op.Transpose(panels, perm=[0, 2, 1]), axis=2)
    return op.Cast(op.Slice(rows, [0], op.Unsqueeze(row_count, [0])), to=TensorProto.FLOAT)


def _from_panels_rule(panels: Type, row_count: int) -> Type:
    count, inputs, width = panels.shape
    require((count, width) == (panel_count(row_count), PANEL_WIDTH), "panels hold row_count rows")
    return Type(ir.DataType.FLOAT, (row_count, inputs))


def _from_panels_sample(random: Generator) -> Case:
    return _packed(Case(LINEAR.sample(random).inputs[1:]))


def PanelLinear(x: Tensor, panels: Tensor, row_count: int) -> Tensor:
    return own.Linear(x, own.FromPanels(panels, row_count=row_count))


def _panel_linear_rule(x: Type, panels: Type, row_count: int) -> Type | list[Type]:
    return LINEAR.rule(x, _from_panels_rule(panels, row_count))


def panel_product_cost(x: Type, *_: Type, row_count: int, **layout: int) -> Cost:
    return Cost(2 * x.width * row_count)


def PanelEmbedding(ids: Tensor, panels: Tensor, row_count: int) -> Tensor:
    """Reads the panels of the head, so that a tied matrix is stored once."""
    return own.Embedding(ids, own.FromPanels(panels, row_count=row_count))


def _panel_embedding_rule(ids: Type, panels: Type, row_count: int) -> Type | list[Type]:
    return EMBEDDING.rule(ids, _from_panels_rule(panels, row_count))


def _packed(case: Case) -> Case:
    *others, weight = case.inputs
    return Case([*others, to_panels(weight)], {"row_count": len(weight)})


FROM_PANELS = Op(
    FromPanels,
    _from_panels_rule,
    _from_panels_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=("panels",),
    cost=free,
)
PANEL_LINEAR = Op(
    PanelLinear,
    _panel_linear_rule,
    lambda r: _packed(LINEAR.sample(r)),
    version=1,
    reach=PER_TOKEN,
    matrices=("panels",),
    cost=panel_product_cost,
    kernels=CPU,
)
PANEL_EMBEDDING = Op(
    PanelEmbedding,
    _panel_embedding_rule,
    lambda r: _packed(EMBEDDING.sample(r)),
    version=1,
    reach=PER_TOKEN,
    matrices=("panels",),
    cost=free,
    kernels=CPU,
)
