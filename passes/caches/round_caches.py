"""Let packed sequences keep the marked caches as bytes, in pools with inputs of their own.

Each is an optional input `past_key_values.N.*_codes`, with an output `present.N.*_codes`.
"""

import onnx_ir as ir

from lowering.graph.editing import add_optional_input, nodes_of, replace
from lowering.ops.cpu.paged_attention import CACHED_PAGED_ATTENTION, PAGED_ATTENTION
from lowering.ops.cpu.rounded_attention import CACHED_ROUNDED_ATTENTION, ROUNDED_ATTENTION, no_codes
from lowering.ops.record import Type
from lowering.ops.standard import attributes_of, type_of
from lowering.passes.caches.choose_rounded_caches import MARK


def round_caches(model: ir.Model) -> None:
    graph, codes = model.graph, dict[ir.Value | None, ir.Value]()
    marked = {node for node in graph if node.metadata_props.pop(MARK, None)}
    for node in nodes_of(graph, CACHED_PAGED_ATTENTION):
        pasts = node.inputs[3:5]
        if node in marked and type_of(pasts[0]).dtype == ir.DataType.FLOAT16:
            inputs = *node.inputs, *(_add_pool(graph, past) for past in pasts)
            outputs = replace(
                node, CACHED_ROUNDED_ATTENTION, *inputs, **attributes_of(node)
            ).outputs
            for present, pool in zip(outputs[1:3], outputs[3:], strict=True):
                pool.name, codes[present] = f"{present.name}_codes", pool
                graph.outputs.append(pool)
    for node in nodes_of(graph, PAGED_ATTENTION):
        if node.inputs[1] in codes:
            pools = (codes[present] for present in node.inputs[1:3])
            replace(node, ROUNDED_ATTENTION, *node.inputs, *pools, **attributes_of(node))


def _add_pool(graph: ir.Graph, past: ir.Value | None) -> ir.Value:
    assert past is not None
    empty = no_codes(type_of(past))
    pool = Type(ir.DataType.INT8, ("pages", empty.shape[1], "page_slots", empty.shape[3]))
    return add_optional_input(graph, f"{past.name}_codes", empty, pool)
