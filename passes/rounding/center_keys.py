"""Take a large bias back out of the keys, before they are rounded to 16 bits. This is exact.

Taking one vector from every key changes no softmax of uncapped scores. A bias of hundreds, as some
Qwen models have, would leave few bits for what tells keys apart. In channels that turn slowly,
little of it is left.
"""

import onnx_ir as ir

from lowering.graph.editing import insert_after, nodes_of, producer_of, read_instead, weight_of
from lowering.graph.parameters import role_of
from lowering.ops.model.rowwise import ROTARY
from lowering.passes.caches.add_caches import type_of_caches
from lowering.passes.caches.choose_cache_type import blurs_keys
from lowering.passes.rounding.narrow_activations import keep_wide
from lowering.weights.roles import Role


def center_keys(model: ir.Model) -> None:
    if type_of_caches(model.graph) == ir.DataType.FLOAT:
        return
    for rotary in nodes_of(model.graph, ROTARY):
        add = producer_of(rotary.inputs[0])
        bias = add.inputs[-1]
        capped = any("cap" in reader.attributes for reader in rotary.successors())
        if role_of(bias) is Role.KEY_BIAS and not capped and blurs_keys(weight_of(bias)):
            centered = insert_after(rotary, "Sub", *rotary.outputs, bias)
            read_instead(rotary.outputs, centered)
            keep_wide(*rotary.predecessors(), rotary, centered)
