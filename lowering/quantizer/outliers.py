"""Find the channels of a product's input that rounding would let drown the others.

A channel that is a thousand times its neighbours does harm twice. It multiplies the rounding error
of its column, and it sets the step to which the rest of its group is rounded. Channels are judged
by a few rows of the weights that make them, since running the model would slow every export.
"""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.graph.editing import nodes_of, producer_of, weight_of
from lowering.ops.model.attention import ATTENTION
from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.ops.model.rowwise import GEGLU, RMS_NORM, SWIGLU
from lowering.ops.standard import type_of
from lowering.quantizer.sampled_columns import Sizes, column_sizes, relative

Channels = NDArray[np.int64]

# In multiples of the median. A loud channel is harmless if its column makes as much of it.
_ALWAYS_TOO_LOUD, _TOO_LOUD_IF_WEAK, _MILD = 64, 16, 4
_WEAK = 0.4
_VANISHING = 1 / 100  # such a column may be there to cancel an outlier that no sample shows
_MOST_VANISHING = 32
_ROWS_FOR_ONE_READ = 16  # reading a lone row takes as long as streaming this many


def find_outliers(graph: ir.Graph, matrices: list[ir.Value]) -> dict[ir.Value, Channels]:
    """For each of the matrices that has any, the channels in rising order."""
    embedding, *_ = nodes_of(graph, EMBEDDING)
    stream = relative(column_sizes(embedding.inputs[1]))
    stream[stream <= _TOO_LOUD_IF_WEAK] = 1  # the blocks soon add more than such differences
    found = {}
    for matrix in matrices:
        products = [node for node in matrix.consumers() if node.op_type == LINEAR.name]
        if products and len(channels := _outliers(products[0], stream)):
            found[matrix] = channels
    return found


def _outliers(product: ir.Node, stream: Sizes) -> Channels:
    """`stream` is how many times the usual size each channel of the residual stream is."""
    x, matrix = product.inputs
    sizes, maker = relative(column_sizes(matrix)), producer_of(x)
    if maker.op_type == RMS_NORM.name:
        gains = relative(np.abs(weight_of(maker.inputs[1]).whole()))
        gains *= stream if len(stream) == len(gains) else 1
    else:
        # Each channel has a row of its own, and only those of weak columns are read.
        weak, gains = np.flatnonzero(sizes < _WEAK), np.ones_like(sizes)
        gains[weak] = _gains(maker, weak) if len(weak) else 1
    outliers = gains > np.where(sizes < _WEAK, _TOO_LOUD_IF_WEAK, _ALWAYS_TOO_LOUD)

    # Milder ones count where together they bring more error than the whole product usually has.
    mild = (gains > _MILD) & (sizes < _WEAK) & ~outliers
    if mild.any() and np.linalg.norm(gains[mild]) > np.linalg.norm((gains * sizes)[~outliers]):
        outliers |= mild

    # Many such columns are a pruned matrix. Among a source's codes, any weak one rounds to zero.
    vanishing = sizes < _VANISHING
    if vanishing.sum() <= _MOST_VANISHING and not weight_of(matrix).quantization:
        outliers |= vanishing
    return np.flatnonzero(outliers)


def _gains(maker: ir.Node, channels: Channels) -> Sizes:
    """How many times the usual size some channels of a gated unit's or attention's output are."""
    if maker.op_type in (SWIGLU.name, GEGLU.name):
        gate, up = (_row_gains(producer_of(value), channels) for value in maker.inputs)
        return np.maximum(gate, up)
    if maker.op_type != ATTENTION.name:
        return np.ones(len(channels))  # no weight is known to make these channels
    # The first loop's attention, whose query heads share each head of values.
    values = maker.inputs[2]
    heads, head_width = int(type_of(values).shape[1]), type_of(values).width
    head, place = np.divmod(channels, head_width)
    rows = head * heads * head_width // type_of(maker.outputs[0]).width * head_width + place
    return _row_gains(producer_of(producer_of(values).inputs[0]), rows)


def _row_gains(projection: ir.Node, rows: Channels) -> Sizes:
    """How many times the usual size some outputs of a product are, with its bias if it has one."""
    if projection.op_type == "Add":
        projection = producer_of(projection.inputs[0])
    matrix = projection.inputs[-1]
    if projection.op_type != LINEAR.name or not (usual := column_sizes(matrix)).any():
        return np.ones(len(rows))
    weight = weight_of(matrix).widened()
    if len(rows) > weight.shape[0] // _ROWS_FOR_ONE_READ:
        totals = np.concatenate([np.abs(piece).sum(axis=1) for piece in weight.pieces()])[rows]
    else:
        totals = np.array([np.abs(weight.rows(row, row + 1)).sum() for row in rows.tolist()])
    gains: Sizes = totals / usual.sum()
    for add in projection.successors():
        bias = add.inputs[-1]
        if add.op_type == "Add" and bias is not None and bias.const_value is not None:
            gains = np.maximum(gains, np.abs(weight_of(bias).whole()[rows]) / np.linalg.norm(usual))
    return gains
