"""Compute in 16 bits, from the embedding to the logits. Rotary angles are worked out in float32."""

import onnx_ir as ir

from lowering.graph.editing import infer_types, insert_after, insert_before, weight_of
from lowering.ops.standard import type_of
from lowering.passes.caches.add_caches import type_of_caches
from lowering.passes.weights.encode_weights import matrices

_WIDE = "stays in float32"


def choose_activation_type(graph: ir.Graph) -> ir.DataType:
    """Choose the type to compute in, which is the matrices' own.

    Quantized matrices have float16 scales, and only float32 holds a mix of types.
    """
    weights = list(map(weight_of, matrices(graph)))
    if any(weight.quantization for weight in weights):
        return ir.DataType.FLOAT16
    dtype, *others = {weight.dtype for weight in weights}
    return ir.DataType.FLOAT if others else ir.DataType.from_numpy(dtype)


def keep_wide(*nodes: ir.Node) -> None:
    """Have these nodes stay in float32."""
    for node in nodes:
        node.meta[_WIDE] = True


def narrow_activations(model: ir.Model) -> None:
    """Compute in the caches' type. onnxruntime folds the casts of weights as it loads."""
    if (dtype := type_of_caches(model.graph)) == ir.DataType.FLOAT:
        return
    graph, casts = model.graph, dict[tuple[ir.Value, ir.DataType], ir.Value]()
    for node in [node for node in graph if _reads_activations(node)]:
        to = ir.DataType.FLOAT if _WIDE in node.meta else dtype
        for index, value in enumerate(node.inputs):
            assert value is not None
            if type_of(value).dtype.is_floating_point() and value.dtype != to:
                casts[value, to] = casts.get((value, to)) or _cast(value, to, node)
                node.replace_input_with(index, casts[value, to])
        infer_types(node)

    narrow = graph.outputs[0]
    graph.outputs[0] = logits = _cast(narrow, ir.DataType.FLOAT, graph[-1])
    narrow.name, logits.name = "narrow_logits", narrow.name


def activation_type(graph: ir.Graph) -> ir.DataType:
    """The type that a graph's blocks compute in."""
    return type_of(ir.convenience.create_value_mapping(graph)["loops.0.blocks.0.output"]).dtype


def _cast(value: ir.Value, to: ir.DataType, reader: ir.Node) -> ir.Value:
    """Beside the node that makes the value, or for a weight, the one that reads it."""
    if producer := value.producer():
        return insert_after(producer, "Cast", value, to=to).outputs[0]
    return insert_before(reader, "Cast", value, to=to).outputs[0]


def _reads_activations(node: ir.Node) -> bool:
    """The others start from ids, positions or constants."""
    first = node.inputs[0]
    return first is not None and type_of(first).dtype.is_floating_point() and not first.const_value
