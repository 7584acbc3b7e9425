"""Store each quantized matrix as codes, scales and offsets, for the targets without our kernels."""

from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.ops.blocks import BLOCK_EMBEDDING, FROM_BLOCKS, block_bits, to_blocks
from lowering.ops.linear import EMBEDDING
from lowering.ops.standard import type_of
from lowering.ops.stock import BLOCK_LINEAR, STOCK_LINEAR
from lowering.passes.editing import (
    add_initializer,
    insert_before,
    replace,
    set_tensor,
    shared_constant,
    shared_integers,
    weight_of,
)
from lowering.passes.encode_weights import matrices
from lowering.passes.weights import FLOAT32, Quantization, Weight, WeightTensor, in_pieces


def split_blocks(model: ir.Model, stock_ops: bool) -> None:
    """With `stock_ops` products read the codes. Without, the matrix is unpacked in the graph."""
    graph = model.graph
    for codes in matrices(graph):
        weight = weight_of(codes)
        if weight.quantization is None:
            continue
        layout, (outputs, inputs) = weight.quantization.layout, weight.shape
        bits, groups = block_bits(layout), inputs // layout.group

        shape = (outputs, groups, layout.group * bits // 8)
        set_tensor(codes, _part(weight, 0, shape, np.dtype(np.uint8)))
        scales = add_initializer(graph, f"{codes.name}.scales", _part(weight, 1, shape[:2]))
        if layout.offsets:
            offsets = add_initializer(graph, f"{codes.name}.offsets", _part(weight, 2, shape[:2]))
        else:
            offsets = shared_constant(graph, f"zeros[{outputs}]", np.zeros((outputs, 1), FLOAT32))

        unpacked = None
        for node in codes.consumers():
            x = node.inputs[0]
            if node.op_type == EMBEDDING.name:
                replace(node, BLOCK_EMBEDDING, x, codes, scales, offsets, bits=bits)
            elif stock_ops:
                sizes = {"inputs": inputs, "outputs": outputs, "bits": bits, "group": layout.group}
                if layout.offsets:
                    product = insert_before(node, BLOCK_LINEAR, x, codes, scales, **sizes)
                    replace(node, "Add", *product.outputs, _offset_term(node, offsets, shape[1]))
                else:
                    replace(node, BLOCK_LINEAR, x, codes, scales, **sizes)
            else:
                if unpacked is None:
                    unpacked = insert_before(node, FROM_BLOCKS, codes, scales, offsets, bits=bits)
                node.replace_input_with(1, unpacked.outputs[0])


def _offset_term(linear: ir.Node, offsets: ir.Value, groups: int) -> ir.Value:
    """Each group's offset times the sum of its inputs. MatMulNBits' own float offsets are slow."""
    x, graph = linear.inputs[0], linear.graph
    assert graph is not None
    by_group = shared_integers(graph, 0, 0, groups, type_of(x).width // groups)
    (grouped,) = insert_before(linear, "Reshape", x, by_group).outputs
    (sums,) = insert_before(
        linear, "ReduceSum", grouped, shared_integers(graph, 3), keepdims=0
    ).outputs
    return insert_before(linear, STOCK_LINEAR, sums, offsets).outputs[0]


def _part(
    weight: Weight, index: int, shape: tuple[int, ...], dtype: np.dtype[Any] = FLOAT32
) -> WeightTensor:
    def rows(start: int, stop: int) -> NDArray[Any]:
        return _parts(weight.shape, weight.quantization)[index][start:stop]

    return WeightTensor(Weight(shape, dtype, rows))


@lru_cache(maxsize=1)
def _parts(shape: tuple[int, ...], codes: Quantization) -> list[NDArray[Any]]:
    """A matrix's parts are written one after another, and are quantized once for all of them."""
    pieces = in_pieces(lambda start, stop: to_blocks(codes.rows(start, stop)), shape)
    return [np.concatenate(part) for part in zip(*pieces, strict=True)]
