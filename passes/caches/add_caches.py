"""Give each block of each loop a cache, as `past_key_values.N.*` in and `present.N.*` out.

N counts blocks through the loops. Whatever else attends to a block's keys, as later loops do, reads
that same cache.
"""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from lowering.graph.editing import add_input, nodes_of, replace
from lowering.graph.types import reach_of
from lowering.ops.cache.in_place import APPEND_HEADS, CACHED_ATTENTION
from lowering.ops.model.attention import ATTENTION, SPLIT_HEADS
from lowering.ops.record import Type
from lowering.ops.standard import attributes_of, type_of
from lowering.ops.traits import Window

_HALVES = ("key", "value")


def add_growing_caches(model: ir.Model) -> None:
    """Add KV caches that grow: each run returns the past with the new tokens after it."""
    graph = model.graph
    for index, _, splits in _caches(graph):
        for half, split in zip(_HALVES, splits, strict=True):
            past = _add_past(graph, index, half, split, ir.DataType.FLOAT, "past")
            appended = replace(split, APPEND_HEADS, past, split.inputs[0])
            _add_present(graph, index, half, appended.outputs[0])


def add_in_place_caches(model: ir.Model, choose_type: Callable[[ir.Graph], ir.DataType]) -> None:
    """Add KV caches of a fixed size, which a caller can bind as both past and present."""
    graph, dtype = model.graph, choose_type(model.graph)
    for index, attention, splits in _caches(graph):
        query, _, _, mask = attention.inputs
        new = [split.inputs[0] for split in splits]
        pasts = [
            _add_past(graph, index, half, split, dtype, f"slots_{index}")
            for half, split in zip(_HALVES, splits, strict=True)
        ]
        inputs = query, *new, *pasts, mask
        cached = replace(attention, CACHED_ATTENTION, *inputs, **attributes_of(attention))
        for half, split, present in zip(_HALVES, splits, cached.outputs[1:], strict=True):
            split.outputs[0].replace_all_uses_with(present)
            graph.remove(split, safe=True)
            _add_present(graph, index, half, present)


def ring_window(writer: ir.Node) -> int | None:
    """Return the window that a node's cache can be a ring of, or None if it needs every token.

    It does if another node attends to it, as that one would find a long run's first keys gone.
    """
    if not isinstance(reach_of(writer), Window) or any(x.uses() for x in writer.outputs[1:]):
        return None
    return writer.attributes.get_int("window") or None


def type_of_caches(graph: ir.Graph) -> ir.DataType:
    """Return the element type of the caches that have been added."""
    return type_of(graph.outputs[1]).dtype


def _caches(graph: ir.Graph) -> Iterator[tuple[int, ir.Node, list[ir.Node]]]:
    """For each pair of keys and values: its number, its first reader and the nodes that make it."""
    first_readers: dict[tuple[ir.Node, ...], ir.Node] = {}
    for attention in nodes_of(graph, ATTENTION):
        splits = [node for node in attention.predecessors() if node.op_type == SPLIT_HEADS.name]
        first_readers.setdefault(tuple(splits), attention)
    for index, (pair, attention) in enumerate(first_readers.items()):
        yield index, attention, list(pair)


def _add_past(
    graph: ir.Graph, index: int, half: str, split: ir.Node, dtype: ir.DataType, slots: str
) -> ir.Value:
    batch, heads, _, head_width = type_of(split.outputs[0]).shape
    past = Type(dtype, (batch, heads, slots, head_width))
    return add_input(graph, f"past_key_values.{index}.{half}", past)


def _add_present(graph: ir.Graph, index: int, half: str, present: ir.Value) -> None:
    present.name = f"present.{index}.{half}"
    graph.outputs.append(present)
