"""Quantize matrices with no calibration text. Each weight is rounded by itself, as it streams."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from lowering.graph.editing import weight_of
from lowering.ops.model.linear import LINEAR
from lowering.quantizer.importance import Importance
from lowering.quantizer.levels import round_rotated
from lowering.quantizer.rows import quantize
from lowering.weights.layouts import Layout
from lowering.weights.lazy import Weight
from lowering.weights.rotated import RotatedLayout

Layouts = dict[ir.Value, Layout | RotatedLayout]
Quantizer = Callable[[ir.Graph, Layouts], dict[ir.Value, Weight]]
"""Gives each of some of a graph's matrices in its layout."""


def rounded_matrices(graph: ir.Graph, layouts: Layouts) -> dict[ir.Value, Weight]:
    importance, rounded = Importance(graph), {}
    for group in by_input(layouts):
        sources = {str(matrix.name): weight_of(matrix) for matrix in group}
        width = weight_of(group[0]).shape[1]
        balance = Weight.computed((width,), partial(importance.balance, sources))
        for matrix, (name, weight) in zip(group, sources.items(), strict=True):
            if isinstance(layout := layouts[matrix], RotatedLayout):
                rounded[matrix] = round_rotated(weight, layout, balance, name)
            else:
                columns = partial(importance.of, name, width)
                rounded[matrix] = quantize(weight, layout, columns, name)
    return rounded


def by_input(matrices: Layouts) -> list[list[ir.Value]]:
    """Group the matrices by what they multiply. A table that is only looked up stands alone."""
    groups: dict[frozenset[ir.Value | None], list[ir.Value]] = {}
    for matrix in matrices:
        inputs = [node.inputs[0] for node in matrix.consumers() if node.op_type == LINEAR.name]
        groups.setdefault(frozenset(inputs or [matrix]), []).append(matrix)
    return list(groups.values())
