"""A decoder as a graph: the model's mathematics, with no cache and nothing of any target's."""

from collections.abc import Mapping

import onnx_ir as ir

from lowering.model.decoder import Decoder
from lowering.model.part import PartWriter
from lowering.weights.lazy import Weight


def build_graph(decoder: Decoder, weights: Mapping[str, Weight]) -> ir.Model:
    """Have each part build its nodes. Loops are unrolled, and share their initializers."""
    g = PartWriter(decoder.architecture, weights)
    g.graph.metadata_props["maximum_context"] = str(decoder.maximum_context)
    g.embedded = x = g.part(decoder.embedding, g.ids)
    x.name = "token_embedding.output"
    g.kept |= {part: (g.part(part, x),) for part in decoder.side_inputs}
    for visit in decoder.visits():
        if visit.before:
            x = g.part(visit.before, x)
        g.loop, g.block, g.block_input = visit.loop, visit.block, x
        x = g.part(decoder.blocks[visit.block], x)
        x.name = f"loops.{visit.loop}.blocks.{visit.block}.output"
        g.block = None
    return g.finish(g.part(decoder.head, x))
