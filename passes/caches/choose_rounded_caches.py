"""Mark the caches that can be rounded to bytes: those whose heads have no loud channel.

A head has one step, which its loudest channels would set. Sizes are judged from the weights that
make the keys and values, so this runs before those are quantized.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from lowering.graph.editing import nodes_of, producer_of, weight_of
from lowering.ops.catalog import record_of
from lowering.ops.cpu.rounded_attention import HEAD_WIDTHS
from lowering.ops.model.attention import ATTENTION
from lowering.ops.model.linear import LINEAR
from lowering.ops.model.rowwise import PARTIAL_ROTARY, RMS_NORM, ROTARY
from lowering.ops.standard import type_of
from lowering.quantizer.groups import Floats
from lowering.weights.lazy import FLOAT32, WeightTensor

MARK = "rounded_cache"
_MOST_LOUDNESS = 3  # a head's root mean square over its median channel; errors grow in proportion


@np.errstate(all="ignore")
def choose_rounded_caches(model: ir.Model) -> None:
    row_sizes = cache(_row_sizes)  # loops share their matrices

    def sizes(value: ir.Value | None) -> Floats | None:
        """Estimate each channel's root mean square, or give None for ops that are not known."""
        node = producer_of(value)
        op, x, last = record_of(node), node.inputs[0], node.inputs[-1]
        if op is LINEAR and record_of(norm := producer_of(x)) is RMS_NORM:
            return row_sizes(last, norm.inputs[1])
        if op not in (ROTARY, PARTIAL_ROTARY, RMS_NORM) and node.op_type != "Add":
            return None
        if (before := sizes(x)) is None or op in (ROTARY, PARTIAL_ROTARY):
            return before
        if last is None or not isinstance(last.const_value, WeightTensor):
            return None
        term = np.resize(np.abs(weight_of(last).whole()), len(before))
        return before * term if op is RMS_NORM else np.hypot(before, term)

    def is_even(heads: ir.Value | None) -> bool:
        width, channels = type_of(heads).width, sizes(producer_of(heads).inputs[0])
        if width not in HEAD_WIDTHS or channels is None:
            return False
        squares = np.square(channels, dtype=np.float64).reshape(-1, width)
        return bool((squares.mean(axis=1) <= _MOST_LOUDNESS**2 * np.median(squares, axis=1)).all())

    for attention in nodes_of(model.graph, ATTENTION):
        if all(map(is_even, attention.inputs[1:3])):
            attention.metadata_props[MARK] = "int8"


def _row_sizes(matrix: ir.Value | None, norm_scale: ir.Value | None) -> Floats:
    energies = np.square(weight_of(norm_scale).whole(), dtype=FLOAT32)
    pieces = weight_of(matrix).widened().pieces()
    rows: Floats = np.concatenate([np.einsum("rc,rc,c->r", one, one, energies) for one in pieces])
    return np.sqrt(rows)
