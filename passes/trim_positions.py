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

from lowering.ops.attention import CACHED_ATTENTION
from lowering.ops.positions import LAST_POSITIONS
from lowering.ops.standard import type_of
from lowering.passes.editing import add_initializer, infer_types, insert_before


def trim_positions(model: ir.Model) -> None:
    """Adds the optional inputs `logit_count` and `tokens_to_follow`."""
    graph = model.graph
    counts = [
        add_initializer(graph, name, ir.Tensor(np.array(default, np.int64)))
        for name, default in (("logit_count", 1), ("tokens_to_follow", 0))
    ]
    graph.inputs.extend(counts)

    margins: dict[ir.Value, float] = {graph.outputs[0]: 0}
    needs: dict[ir.Node, list[tuple[int, ir.Value, float]]] = {}
    for node in reversed(graph):
        margin = max(margins.get(output, 0) for output in node.outputs)
        needs[node] = list(_needs(node, margin))
        if any(type_of(value).dtype == ir.DataType.INT64 for _, value, _ in needs[node]):
            # Ids and positions are read whole: what is made from them is cheap.
            margin, needs[node] = math.inf, []
        margins.update(dict.fromkeys(node.outputs, margin))
        for _, value, needed in needs[node]:
            margins[value] = max(margins.get(value, 0), needed)

    trimmed: dict[tuple[ir.Value, float], ir.Value] = {}
    for node in list(graph):
        for index, value, needed in needs[node]:
            if needed < margins[value]:
                if (value, needed) not in trimmed:
                    last = insert_before(node, LAST_POSITIONS, value, *counts, extra=int(needed))
                    trimmed[value, needed] = last.outputs[0]
                node.replace_input_with(index, trimmed[value, needed])
        infer_types(node)


def _needs(node: ir.Node, margin: float) -> Iterator[tuple[int, ir.Value, float]]:
    """Each input that has a row for every token, with its place and the margin it must have."""
    for index, value in enumerate(node.inputs):
        if value is not None and type_of(value).shape[1:2] == ("tokens",):
            if node.op_type == CACHED_ATTENTION.name and index > 0:
                yield index, value, margin + (node.attributes.get_int("window") or math.inf) - 1
            else:
                yield index, value, margin
