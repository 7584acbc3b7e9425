"""Read from a lowered graph what a runtime needs to know to drive it."""

import onnx_ir as ir

from lowering.model.decoder import Decoder
from lowering.ops.catalog import record_of
from lowering.ops.cpu.rounded_attention import CACHED_ROUNDED_ATTENTION
from lowering.ops.cpu.steps import PEEKING_ATTENTION
from lowering.ops.standard import type_of
from lowering.passes.caches.add_caches import ring_window
from lowering.storage.interface import CacheRecord, Interface
from lowering.targets.target import SPARE_SLOTS, Target

_PAST = "past_key_values."


def describe(graph: ir.Graph, target: Target, decoder: Decoder) -> Interface:
    """Describe a graph whose passes have run, and whose ops have not been inlined yet."""
    context = int(graph.metadata_props["maximum_context"])
    inputs = {str(value.name): value for value in graph.inputs}
    keys = [one for name, one in inputs.items() if name.startswith(_PAST) and name.endswith("key")]
    return Interface(
        provider=target.provider,
        own_ops=any(record_of(node) in target.kept_ops for node in graph),
        inputs=tuple(name for name in inputs if not name.startswith(_PAST)),
        caches=tuple(_cache(number, past, context) for number, past in enumerate(keys)),
        fixed_size_caches=type_of(keys[0]) == type_of(graph.outputs[1]),
        spare_slots=SPARE_SLOTS,
        chunked_batches=target.chunked_batches,
        exact_steps=target.exact_steps,
        vocabulary_size=type_of(graph.outputs[0]).width,
        maximum_context=context,
        rope_switch=decoder.rope_switch,
        parameter_count=decoder.parameter_count(),
        loop_count=decoder.loop_count,
    )


def _cache(number: int, past: ir.Value, context: int) -> CacheRecord:
    (writer,) = (node for node in past.consumers() if node.op_type != PEEKING_ATTENTION.name)
    window = ring_window(writer)
    return CacheRecord(
        number=number,
        heads=int(type_of(past).shape[1]),
        head_width=type_of(past).width,
        ring_window=window if window and window < context else None,
        rounded=record_of(writer) is CACHED_ROUNDED_ATTENTION,
    )
