"""Which layout each matrix gets. The file's size must be known before any row is quantized."""

from typing import Literal

import numpy as np
import onnx_ir as ir

from lowering.graph.editing import weight_of
from lowering.graph.parameters import role_of
from lowering.ops.model.rowwise import RMS_NORM
from lowering.quantizer.groups import Floats
from lowering.quantizer.sampled_columns import column_sizes
from lowering.weights.layouts import Layout
from lowering.weights.roles import Role
from lowering.weights.rotated import SPANS, Bits, RotatedLayout

_TINY = 1e-5  # the scales of smaller weights would be a few steps of float16's smallest
_MOST_UNEVEN = {4: 12, 8: 64}  # by bits; a column past this takes its neighbours' range
# For each weight, an error in the head moves the logits most, and one in gate or up least.
_ROTATED_BITS: dict[Role | None, Bits] = {Role.HEAD: 6, Role.GATE: 4, Role.UP: 4, Role.EMBEDDING: 4}


def choose_rotated_layout(matrix: ir.Value, bits: Literal[4, 8]) -> RotatedLayout | None:
    """Choose for our CPU kernels, or give None if no span divides the matrix's width."""
    spans = [span for span in SPANS if weight_of(matrix).shape[1] % span == 0]
    chosen = _ROTATED_BITS.get(role_of(matrix), 5) if bits == 4 else bits
    return RotatedLayout(chosen, spans[0]) if spans else None


def choose_layout(matrix: ir.Value, bits: Literal[4, 8]) -> Layout | None:
    """Choose among the layouts that onnxruntime has, or give None if none can hold the matrix."""
    if weight_of(matrix).shape[1] % 32:
        return None
    # For each byte, errors in these two move the logits several times more than any others'.
    wanted = Layout(8 if role_of(matrix) in (Role.VALUE, Role.HEAD) else bits)
    unevenness = _unevenness(matrix)
    fitting = (layout for layout in (wanted, Layout(8)) if unevenness <= _MOST_UNEVEN[layout.bits])
    return next(fitting, None)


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
