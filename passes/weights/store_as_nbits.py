"""Store each quantized matrix as codes, scales and offsets, for the targets without our kernels."""

from collections import deque
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.graph.editing import (
    add_initializer,
    insert_before,
    replace,
    set_tensor,
    shared_constant,
    shared_integers,
    weight_of,
)
from lowering.ops.model.linear import EMBEDDING
from lowering.ops.onnxruntime.nbits import BLOCK_EMBEDDING, FROM_NBITS, stored_bits, to_nbits
from lowering.ops.onnxruntime.products import CONTRIB_LINEAR, NBITS_LINEAR
from lowering.ops.standard import type_of
from lowering.passes.weights.encode_weights import matrices
from lowering.weights.layouts import Layout
from lowering.weights.lazy import FLOAT16, FLOAT32, Quantization, Weight, WeightTensor

# Scales are written this many tensors after their codes, by when the codes' thread has finished.
_DELAY = 16


def store_as_nbits(model: ir.Model, contrib_ops: bool, narrow: bool) -> None:
    """With `contrib_ops` products read the codes. Without, the matrix is unpacked in the graph.

    With `narrow`, scales are stored as float16 in the layouts where that holds them exactly.
    """
    graph, delayed = model.graph, deque[ir.Value]()
    for codes in matrices(graph):
        weight = weight_of(codes)
        if weight.quantization is None:
            continue
        layout, parts = weight.quantization.layout, _Parts(weight.shape, weight.quantization)
        set_tensor(codes, parts.tensor(0))
        scales = add_initializer(
            graph,
            f"{codes.name}.scales",
            parts.tensor(1, FLOAT16 if narrow and not layout.multiplied else FLOAT32),
        )
        if layout.offsets:
            offsets = add_initializer(graph, f"{codes.name}.offsets", parts.tensor(2))
        else:
            zeros = np.zeros((weight.shape[0], 1), FLOAT32)
            offsets = shared_constant(graph, f"zeros[{len(zeros)}]", zeros)
        _redirect_readers(layout, contrib_ops, narrow, codes, scales, offsets)

        delayed += [scales, offsets]
        for value in [codes, *(delayed.popleft() for _ in range(len(delayed) - _DELAY))]:
            graph.register_initializer(graph.initializers.pop(str(value.name)))
    for value in delayed:
        graph.register_initializer(graph.initializers.pop(str(value.name)))


def _redirect_readers(
    layout: Layout,
    contrib_ops: bool,
    narrow: bool,
    codes: ir.Value,
    scales: ir.Value,
    offsets: ir.Value,
) -> None:
    bits, (outputs, groups) = stored_bits(layout), map(int, type_of(scales).shape)
    sizes = {"inputs": groups * layout.group, "outputs": outputs, "group": layout.group}
    # Only the CPU provider heeds it. At 4 it gives wrong sums where it widens float16 scales.
    sizes["accuracy"] = 0 if narrow else 4
    unpacked = None
    for node in codes.consumers():
        x = node.inputs[0]
        if node.op_type == EMBEDDING.name:
            replace(node, BLOCK_EMBEDDING, x, codes, _widened(node, scales), offsets, bits=bits)
        elif not contrib_ops:
            if unpacked is None:
                unpacked = insert_before(node, FROM_NBITS, codes, scales, offsets, bits=bits)
            node.replace_input_with(1, unpacked.outputs[0])
        elif layout.offsets:
            product = insert_before(node, NBITS_LINEAR, x, codes, scales, bits=bits, **sizes)
            replace(node, "Add", *product.outputs, _offset_term(node, offsets, groups))
        else:
            replace(node, NBITS_LINEAR, x, codes, scales, bits=bits, **sizes)


def _widened(reader: ir.Node, scales: ir.Value) -> ir.Value:
    if scales.dtype == ir.DataType.FLOAT:
        return scales
    return insert_before(reader, "Cast", scales, to=ir.DataType.FLOAT).outputs[0]


def _offset_term(linear: ir.Node, offsets: ir.Value, groups: int) -> ir.Value:
    """Each group's offset times the sum of its inputs. MatMulNBits' own float offsets are slow."""
    x, graph = linear.inputs[0], linear.graph
    assert graph is not None
    by_group = shared_integers(graph, 0, 0, groups, type_of(x).width // groups)
    (grouped,) = insert_before(linear, "Reshape", x, by_group).outputs
    (sums,) = insert_before(
        linear, "ReduceSum", grouped, shared_integers(graph, 3), keepdims=0
    ).outputs
    return insert_before(linear, CONTRIB_LINEAR, sums, offsets).outputs[0]


class _Parts:
    """Reading a matrix's codes keeps its scales and offsets until they are read in turn.

    That saves quantizing it again for each of them. Any other order of reading works too.
    """

    def __init__(self, shape: tuple[int, ...], quantization: Quantization) -> None:
        self._quantization = quantization
        self._shape = shape[0], shape[1] // quantization.layout.group
        self._kept: dict[int, list[NDArray[Any]]] = {}

    def tensor(self, part: int, dtype: np.dtype[Any] = FLOAT32) -> WeightTensor:
        """0 is the codes, 1 the scales and 2 the offsets."""
        if part:
            self._kept[part] = []
            terms = Weight(self._shape, FLOAT32, partial(self._terms, part))
            return WeightTensor(terms.mapped(lambda rows: rows.astype(dtype, copy=False), dtype))
        layout = self._quantization.layout
        shape = (*self._shape, layout.group * stored_bits(layout) // 8)
        return WeightTensor(Weight(shape, np.dtype(np.uint8), self._codes))

    def _codes(self, start: int, stop: int) -> NDArray[Any]:
        parts = to_nbits(self._quantization.rows(start, stop))
        for part, rows in self._kept.items():
            if len(rows) == start:
                rows.extend(parts[part])
        return parts[0]

    def _terms(self, part: int, start: int, stop: int) -> NDArray[Any]:
        rows = self._kept[part]
        if len(rows) < stop:
            return to_nbits(self._quantization.rows(start, stop))[part]
        if stop == self._shape[0]:
            self._kept[part] = []
        return np.stack(rows[start:stop])
