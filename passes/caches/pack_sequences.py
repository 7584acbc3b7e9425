"""Let one run take any mix of sequences and lengths, with no padding.

This adds the optional inputs `sequences` and `pages`. Only attention and trimming need them, as
every other op treats each token by itself. Left out, they mean a padded batch.
"""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.graph.editing import add_optional_input, replace
from lowering.ops.cache.in_place import CACHED_ATTENTION
from lowering.ops.catalog import record_of
from lowering.ops.cpu.paged_attention import CACHED_PAGED_ATTENTION, NO_PAGES, PAGED_ATTENTION
from lowering.ops.cpu.sequences import FIELD_COUNT, NO_SEQUENCES, PACKED_LAST_POSITIONS
from lowering.ops.model.attention import ATTENTION
from lowering.ops.model.positions import LAST_POSITIONS
from lowering.ops.record import Dimension, Type
from lowering.ops.standard import attributes_of, type_of
from lowering.passes.caches.add_caches import ring_window


def pack_sequences(model: ir.Model, spare_slots: int) -> None:
    graph = model.graph
    # Values that are trimmed alike have one name for their axis of tokens, and share a table.
    tables = {_tokens(graph.inputs[0]): _add_table(graph, "sequences", NO_SEQUENCES, FIELD_COUNT)}
    pages = _add_table(graph, "pages", NO_PAGES, "most_pages")
    for node in list(graph):
        op, inputs = record_of(node), node.inputs
        if op is LAST_POSITIONS:
            table = tables[_tokens(inputs[0])]
            packed = replace(node, PACKED_LAST_POSITIONS, *inputs, table, **attributes_of(node))
            tables.setdefault(_tokens(packed.outputs[0]), packed.outputs[1])
        elif op is ATTENTION:
            table = tables[_tokens(inputs[0])]
            replace(node, PAGED_ATTENTION, *inputs, table, pages, **attributes_of(node))
        elif op is CACHED_ATTENTION:
            queries, keys = (tables[_tokens(value)] for value in inputs[:2])
            # With a spare slot for each token of the context, a cache never wraps.
            wraps = ring_window(node) or not node.attributes.get_int("window")
            spare = spare_slots if wraps else int(graph.metadata_props["maximum_context"])
            attributes = attributes_of(node) | {"spare_slots": spare}
            replace(node, CACHED_PAGED_ATTENTION, *inputs, queries, keys, pages, **attributes)


def _tokens(value: ir.Value | None) -> Dimension:
    return type_of(value).shape[1]


def _add_table(
    graph: ir.Graph, name: str, default: NDArray[np.int64], width: Dimension
) -> ir.Value:
    table = Type(ir.DataType.INT64, ("sequence_count", width))
    return add_optional_input(graph, name, default, table)
