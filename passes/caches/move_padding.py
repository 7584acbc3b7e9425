"""Take rows padded on either side, and hand the model the side that its attention needs."""

import onnx_ir as ir

from lowering.graph.editing import insert_after, insert_before, nodes_of, read_instead
from lowering.ops.cache.padding import LAST_PLACES, MOVE_PADDING, PLACE_TOKENS
from lowering.ops.model.linear import EMBEDDING


def move_padding(model: ir.Model, to_the_left: bool) -> None:
    ids, mask, positions, *_ = model.graph.inputs
    given = ids, positions, mask
    moved = insert_before(model.graph[0], MOVE_PADDING, *given, to_the_left=int(to_the_left))
    read_instead(given, moved)
    if not to_the_left:
        insert_after(moved, LAST_PLACES, moved.outputs[2])


def move_padding_on_device(model: ir.Model) -> None:
    """Move each row's padding to its right end.

    A GPU cannot raise an error, so a misplaced token is embedded as NaN.
    """
    ids, mask, positions, *_ = model.graph.inputs
    placed = insert_before(model.graph[0], PLACE_TOKENS, ids, positions, mask)
    read_instead((ids, positions), placed)
    embedding, *_ = nodes_of(model.graph, EMBEDDING)
    checked = insert_after(embedding, "Add", *embedding.outputs, placed.outputs[3])
    read_instead(embedding.outputs, checked)


def last_places(graph: ir.Graph) -> ir.Value:
    """Each row's length less one, in a graph whose padding was moved to the right."""
    node = next(node for node in graph if node.op_type in (LAST_PLACES.name, PLACE_TOKENS.name))
    return next(value for value in node.outputs if value.dtype == ir.DataType.INT32)
