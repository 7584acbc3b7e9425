"""Which layout each matrix gets. The file's size must be known before any row is quantized."""

from typing import Literal

import numpy as np
import onnx_ir as ir

from lowering.graph.editing import weight_of
from lowering.graph.parameters import parameters, role_of
from lowering.ops.model.rowwise import RMS_NORM
from lowering.quantizer.groups import Floats
from lowering.quantizer.sampled_columns import column_sizes
from lowering.weights.layouts import Layout
from lowering.weights.roles import Role

_TINY = 1e-5  # the scales of smaller weights would be a few steps of float16's smallest
_MOST_UNEVEN = {4: 12, 5: 24, 8: 64}  # by bits; a column past this takes its neighbours' range


def choose_layout(matrix: ir.Value, bits: Literal[4, 8], every_layout: bool) -> Layout | None:
    """None if no layout can hold the matrix."""
    if weight_of(matrix).shape[1] % 32:
        return None
    wanted = _int4_layout(matrix, every_layout) if bits == 4 else Layout(8)
    unevenness = _unevenness(matrix)
    fitting = (layout for layout in (wanted, Layout(8)) if unevenness <= _MOST_UNEVEN[layout.bits])
    return next(fitting, None)


def _int4_layout(matrix: ir.Value, every_layout: bool) -> Layout:
    role, width = role_of(matrix), weight_of(matrix).shape[1]
    # For each byte, errors in these two move the logits several times more than any others'.
    sensitive = role in (Role.VALUE, Role.HEAD)
    if not every_layout:
        return Layout(8 if sensitive else 4)

    # A span of 64 takes as many bytes as one of 32, and is coarser.
    span: Literal[32, 128, 256] = 256 if width % 256 == 0 else 128 if width % 128 == 0 else 32
    if sensitive:
        return Layout(5, span, offsets=True)
    # An offset lets a group hold one dominant channel exactly. It costs half a bit at span 32.
    if role in (Role.QUERY, Role.UP):
        return Layout(4, span, offsets=span > 32 or _in_last_blocks(matrix))
    return Layout(4, span, offsets=role not in (Role.ATTENTION_OUTPUT, Role.GATE))


def _in_last_blocks(matrix: ir.Value) -> bool:
    """The inputs of the last two blocks have the most dominant channels."""
    assert matrix.graph is not None
    declared = parameters(matrix.graph)
    last = max(parameter.block or 0 for parameter in declared.values())
    return declared[matrix].block in (last - 1, last)


def _unevenness(matrix: ir.Value) -> float:
    """How many times larger or smaller than a typical column any column that matters is."""
    sizes = column_sizes(matrix)
    if not sizes.any():
        return 1
    typical = np.median(sizes[sizes > 0])
    if typical < _TINY:
        return np.inf
    # A small column is no loss, unless the norm before it makes up for its size.
    contributions = sizes * _input_scales(matrix)
    mattering = sizes[contributions > np.median(contributions) / 2]
    return float(max(sizes.max() / typical, typical / mattering.min(initial=typical)))


def _input_scales(matrix: ir.Value) -> Floats:
    for node in matrix.consumers():
        producer = node.inputs[0] and node.inputs[0].producer()
        if producer and producer.op_type == RMS_NORM.name:
            scales: Floats = np.abs(weight_of(producer.inputs[1]).whole())
            return scales
    return np.ones(1, np.float32)
