"""Take rows padded on either side, and hand the model the side that its attention needs."""

import onnx_ir as ir

from lowering.ops.padding import MOVE_PADDING
from lowering.passes.editing import insert_before


def move_padding(model: ir.Model, to_the_left: bool) -> None:
    ids, mask, positions = model.graph.inputs
    given = ids, positions, mask
    readers = [value.uses() for value in given]
    moved = insert_before(model.graph[0], MOVE_PADDING, *given, to_the_left=int(to_the_left))
    for uses, value in zip(readers, moved.outputs, strict=True):
        for node, index in uses:
            node.replace_input_with(index, value)
