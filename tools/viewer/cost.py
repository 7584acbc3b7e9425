"""The arithmetic that each node of a drawn graph does for one token."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from lowering.ops.catalog import OPS
from lowering.ops.model.rowwise import ROTARY
from lowering.ops.record import DOMAIN, Type
from lowering.ops.traits import Cost, attention_cost, total
from lowering.tools.viewer.snapshot import Node, Role, Tensor

# Our ops state their own costs. These are for the ops that their bodies are written in.
_PER_OUTPUT_CHANNEL = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Sigmoid"], 1),
    "RotaryEmbedding": 3,
    **dict.fromkeys(["RMSNormalization", "SimplifiedLayerNormalization"], 4),
    "SkipSimplifiedLayerNormalization": 5,
}
_ONLY_MOVES = {
    *("Cast", "CastLike", "Concat", "Constant", "Expand", "Flatten", "Gather", "GatherElements"),
    *("Reshape", "Shape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
}


def costs(nodes: Iterable[Node]) -> list[Cost | None]:
    """Each node's cost, for nodes in order. None where the op or its shapes are unknown."""
    seen_as: dict[str, Tensor] = {}
    found: list[Cost | None] = []
    for node in nodes:
        inputs = [seen_as.get(tensor.name, tensor) for tensor in node.inputs]
        if all(tensor.role in ("weight", "constant") for tensor in inputs):
            # It is worked out once, when the model loads, and its readers see a weight.
            role: Role = "weight" if any(t.role == "weight" for t in inputs) else "constant"
            seen_as.update((tensor.name, tensor._replace(role=role)) for tensor in node.outputs)
            found.append(Cost(0))
        else:
            found.append(_own_cost(node) if node.domain == DOMAIN else _foreign_cost(node, inputs))
            if node.op == "Reshape" and not _channels(flat := node.outputs[0]):
                seen_as[flat.name] = flat._replace(shape=inputs[0].shape)
    return found


def _own_cost(node: Node) -> Cost | None:
    types = [Type(ir.DataType.FLOAT, tensor.shape or ()) for tensor in node.inputs]
    attributes = dict(node.attributes)
    if "window" in attributes:
        attributes["window"] = node.window or 0
    try:
        return OPS[node.op].cost(*types, **attributes)
    except (LookupError, TypeError, ValueError):  # a graph from a file may not fit its ops
        return None


def _foreign_cost(node: Node, inputs: list[Tensor]) -> Cost | None:
    if node.op in _ONLY_MOVES:
        return Cost(0)
    channels = _channels(node.outputs[0])
    if node.op == "RMSNormalization":  # an inlined norm runs on flattened tokens
        channels = _channels(inputs[0])
    if node.op in _PER_OUTPUT_CHANNEL:
        return Cost(_PER_OUTPUT_CHANNEL[node.op] * channels) if channels else None
    if node.op == "ReduceSum":
        return Cost(summed) if (summed := _channels(inputs[0])) else None
    if node.is_attention:
        return _attention(node, channels) if channels else None
    matrices = [t for t in inputs if t.role == "weight" and len(t.shape or ()) > 1]
    return _product(node, inputs, matrices) if matrices else None


def _attention(node: Node, channels: int) -> Cost:
    query = Type(ir.DataType.FLOAT, (channels,))
    # With `do_rotary` its input is the query, the key and the value, of which the first two turn.
    turned = (channels + _channels(node.inputs[0])) // 2 if node.size("do_rotary") else 0
    return total(
        [attention_cost(query, window=node.window or 0), ROTARY.cost(query.with_width(turned))]
    )


def _product(node: Node, inputs: list[Tensor], matrices: list[Tensor]) -> Cost | None:
    x = next((tensor for tensor in inputs if tensor.role != "weight"), None)
    if x is None or x.dtype.startswith("int"):
        return Cost(0)  # a look-up
    # Scales and zero points are smaller than the matrix that they belong to.
    largest = max(matrices, key=lambda matrix: matrix.stored_bytes)
    count = sum(matrix.shape == largest.shape for matrix in matrices)
    if rows := node.size("N"):
        weights = rows * _channels(x)
    elif largest.is_float:
        weights = math.prod(size if isinstance(size, int) else 0 for size in largest.shape or ())
    else:
        weights = _channels(node.outputs[0]) * _channels(x)
    return Cost(2 * count * weights) if weights else None


def _channels(tensor: Tensor) -> int:
    """The numbers that it holds for one token, or 0 if its shape does not say."""
    shape = tensor.shape or ()
    if sum(isinstance(size, str) for size in shape) != 2:  # the batch and the tokens
        return 0
    sizes = [size for size in shape if isinstance(size, int)]
    return math.prod(sizes) if sizes else 0
