"""Skip the positions that neither the wanted logits nor the caches depend on. This is exact.

Going backwards from the logits, each value gets a margin: how many positions it needs before the
wanted ones. A window adds its length, less one, to the margin of its keys and values, and a full
cache needs every position. So the last block of any model, every block of a windowed one, and all
later loops have a bounded margin, however long the prompt is.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lowering.graph.editing import add_optional_input, infer_types, insert_before, nodes_of
from lowering.graph.types import reach_of
from lowering.ops.cache.in_place import CACHED_ATTENTION
from lowering.ops.cache.padding import LAST_REAL_POSITIONS
from lowering.ops.catalog import OPS
from lowering.ops.model.attention import ATTENTION
from lowering.ops.model.positions import LAST_POSITIONS
from lowering.ops.record import Type
from lowering.ops.standard import type_of
from lowering.ops.traits import EVERY_TOKEN, Window
from lowering.passes.caches.add_caches import ring_window
from lowering.passes.caches.move_padding import last_places

_EVERY_POSITION = math.inf

_Need = tuple[int, ir.Value, float]
"""An input that has a row for each token: its place, itself, and the margin that it must have."""


def trim_positions(model: ir.Model, spare_slots: int, padded_on_the_right: bool) -> None:
    """Skip the positions that neither the wanted logits nor a KV cache depends on.

    This adds the optional inputs `logit_count` and `tokens_to_follow`.

    Rings get `spare_slots` more keys than their window needs. onnxruntime's attention, which pads
    on the right, takes every position. What is trimmed after it has its rows moved to end together.
    """
    graph = model.graph
    counts = [
        add_optional_input(graph, name, np.array(default, np.int64), Type(ir.DataType.INT64, ()))
        for name, default in (("logit_count", 1), ("tokens_to_follow", 0))
    ]
    attentions = nodes_of(graph, ATTENTION, CACHED_ATTENTION)
    margins, needs = _analyse(graph, spare_slots, set(attentions if padded_on_the_right else ()))

    def last_positions(reader: ir.Node, value: ir.Value, margin: float) -> ir.Node:
        if padded_on_the_right and margins[value] == _EVERY_POSITION:
            inputs = value, last_places(graph), *counts
            return insert_before(reader, LAST_REAL_POSITIONS, *inputs, extra=int(margin))
        return insert_before(reader, LAST_POSITIONS, value, *counts, extra=int(margin))

    trimmed: dict[tuple[ir.Value, float], ir.Node] = {}
    for node in list(graph):
        for index, value, margin in needs[node]:
            if margin < margins[value]:
                if (value, margin) not in trimmed:
                    trimmed[value, margin] = last_positions(node, value, margin)
                node.replace_input_with(index, trimmed[value, margin].outputs[0])
        infer_types(node)


def needed_positions(graph: ir.Graph, tokens: int) -> dict[ir.Node, int]:
    """Count the positions of a prompt that each node must compute for the last one's logits."""
    margins, _ = _analyse(graph, 0, set())
    return {node: int(min(1 + margins[node.outputs[0]], tokens)) for node in graph}


def _analyse(
    graph: ir.Graph, spare_slots: int, whole: set[ir.Node]
) -> tuple[dict[ir.Value, float], dict[ir.Node, list[_Need]]]:
    """The margin that each value is computed with, and what each node needs of its inputs."""
    margins: dict[ir.Value, float] = {}
    needs: dict[ir.Node, list[_Need]] = {}
    for node in reversed(graph):
        margin = max(margins.get(output, 0) for output in node.outputs)
        # What is made straight from ids and positions is cheap.
        from_ids = type_of(node.inputs[0]).dtype == ir.DataType.INT64
        if node in whole or from_ids or reach_of(node) == EVERY_TOKEN:
            margin = _EVERY_POSITION
        margins.update(dict.fromkeys(node.outputs, margin))
        needs[node] = list(_needs(node, margin, spare_slots))
        for _, value, needed in needs[node]:
            margins[value] = max(margins.get(value, 0), needed)
    return margins, needs


def _needs(node: ir.Node, margin: float, spare_slots: int) -> Iterator[_Need]:
    reach = reach_of(node)
    stored = OPS[node.op_type].places(reach.stored) if isinstance(reach, Window) else []
    for index, value in enumerate(node.inputs):
        if value is None or type_of(value).shape[1:2] != ("tokens",):
            continue
        if index in stored:
            window = ring_window(node) or _EVERY_POSITION
            yield index, value, max(margin, spare_slots) + window - 1
        else:
            yield index, value, margin
