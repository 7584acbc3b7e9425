"""Find a later loop's two attentions, its gate and its blend, and make them one LoopAttention."""

from functools import partial
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import MatchResult, RewriteRule

from lowering.graph.editing import producer_of
from lowering.graph.rewriting import declined, rewrite
from lowering.ops.record import DOMAIN
from lowering.ops.standard import type_of
from lowering.passes.caches.move_padding import last_places


def fuse_loop_attention(model: ir.Model) -> None:
    rewrite(model, RewriteRule(_pattern, partial(_replacement, model.graph), _check))


def _pattern(
    op: Any,
    query: Any,
    key: Any,
    value: Any,
    past_keys: Any,
    past_values: Any,
    first_keys: Any,
    first_values: Any,
    mask: Any,
    weight: Any,
    bias: Any,
) -> Any:
    everything = op.Attention(query, first_keys, first_values, mask, window=0, _domain=DOMAIN)
    nearby, keys, values = op.CachedAttention(
        *(query, key, value, past_keys, past_values, mask),
        _domain=DOMAIN,
        _outputs=["nearby", "keys", "values"],
    )
    gate = op.LoopGate(query, weight, bias, _domain=DOMAIN)
    return op.GatedResidual(everything, nearby, gate, _domain=DOMAIN), keys, values


def _check(
    _: Any, past_keys: ir.Value, first_keys: ir.Value, weight: ir.Value, **__: Any
) -> MatchResult:
    ring, first = type_of(past_keys), type_of(first_keys)
    if (ring.dtype, ring.shape[1], ring.width) != (first.dtype, first.shape[1], first.width):
        return declined("the two caches do not have the same heads and type")
    if type_of(weight).width != ring.width:
        return declined("the gate's heads are not the attention's")
    return MatchResult()


def _replacement(graph: ir.Graph, op: Any, nearby: ir.Value, **values: ir.Value) -> Any:
    # A window that covers the context is still one, and gives trimming a bound.
    context = int(graph.metadata_props["maximum_context"])
    return op.LoopAttention(
        *(values[name] for name in ("query", "key", "value", "past_keys", "past_values")),
        last_places(graph),
        *(values[name] for name in ("first_keys", "first_values", "weight", "bias")),
        window=producer_of(nearby).attributes.get_int("window") or context,
        _domain=DOMAIN,
        _outputs=3,
    )
