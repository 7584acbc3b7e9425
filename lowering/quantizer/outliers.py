"""Find the channels of a product's input that rounding would let drown the others.

A channel that is a thousand times its neighbours does harm twice. It multiplies the rounding error
of its column, and it sets the step to which the rest of its group is rounded. Channels are judged
by a few rows of the weights that make them, since running the model would slow every export.
"""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.graph.editing import nodes_of, producer_of, weight_of
from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.ops.model.rowwise import RMS_NORM, SWIGLU
from lowering.ops.standard import type_of
from lowering.quantizer.sampled_columns import Sizes, column_sizes, relative

Channels = NDArray[np.int64]

# In multiples of the median. A loud channel is harmless if its column makes as much of it.
_ALWAYS_TOO_LOUD, _TOO_LOUD_IF_WEAK, _MILD = 64, 16, 4
_WEAK = 0.4
_VANISHING = 1 / 100  # such a column may be there to cancel an outlier that no sample shows
_MOST_SUSPECTS = 32


def find_outliers(graph: ir.Graph, matrices: list[ir.Value]) -> dict[ir.Value, Channels]:
    """For each of the matrices that has any, the channels in rising order."""
    (embedding,) = nodes_of(graph, EMBEDDING)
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
        gains = stream * relative(np.abs(weight_of(maker.inputs[1]).whole()))
    else:
        # Each channel has a row of its own, and only those of the weakest columns are read.
        weak, gains = np.flatnonzero(sizes < _WEAK), np.ones_like(sizes)
        for channel in sorted(weak, key=sizes.__getitem__)[:_MOST_SUSPECTS]:
            gains[channel] = _gain(maker, int(channel))
    outliers = gains > np.where(sizes < _WEAK, _TOO_LOUD_IF_WEAK, _ALWAYS_TOO_LOUD)

    # Milder ones count where together they bring more error than the whole product usually has.
    mild = (gains > _MILD) & (sizes < _WEAK) & ~outliers
    if mild.any() and np.linalg.norm(gains[mild]) > np.linalg.norm((gains * sizes)[~outliers]):
        outliers |= mild

    # Many such columns are a pruned matrix. Among a source's codes, any weak one rounds to zero.
    vanishing = sizes < _VANISHING
    if vanishing.sum() <= _MOST_SUSPECTS and not weight_of(matrix).quantization:
        outliers |= vanishing
    return np.flatnonzero(outliers)


def _gain(maker: ir.Node, channel: int) -> float:
    """How many times the usual size a channel of SwiGLU's or attention's output is."""
    if maker.op_type == SWIGLU.name:
        return max(_row_gain(producer_of(value), channel) for value in maker.inputs)
    # The first loop's attention, whose query heads share each head of values.
    values = maker.inputs[2]
    heads, head_width = int(type_of(values).shape[1]), type_of(values).width
    head, place = divmod(channel, head_width)
    row = head * heads * head_width // type_of(maker.outputs[0]).width * head_width + place
    return _row_gain(producer_of(producer_of(values).inputs[0]), row)


def _row_gain(projection: ir.Node, row: int) -> float:
    """How many times the usual size one output of a product is, with its bias if it has one."""
    bias = 0.0
    if projection.op_type == "Add":
        bias = weight_of(projection.inputs[1]).rows(row, row + 1).item()
        projection = producer_of(projection.inputs[0])
    matrix = projection.inputs[1]
    weights: Sizes = np.abs(weight_of(matrix).widened().rows(row, row + 1), dtype=np.float64)
    usual = column_sizes(matrix)
    if not usual.any():
        return 1
    return float(max(weights.sum() / usual.sum(), abs(bias) / np.linalg.norm(usual)))
