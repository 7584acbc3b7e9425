"""The arithmetic that a node does for one token. A multiply-add counts as two operations."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from lowering.tools.viewer.snapshot import Node, Role, Tensor

_ROTATING, _GATING, _BLENDING = 3, 2, 3
_PER_OUTPUT_CHANNEL = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Sigmoid"], 1),
    **dict.fromkeys(["Rotary", "RotaryEmbedding"], _ROTATING),
    "GatedResidual": _BLENDING,
    "SwiGLU": 3,
    **dict.fromkeys(["RMSNorm", "RMSNormalization", "SimplifiedLayerNormalization"], 4),
    **dict.fromkeys(["AddNorm", "SkipSimplifiedLayerNormalization"], 5),
}
_ONLY_MOVES = {
    *("AppendHeads", "SplitHeads", "LastPositions", "Cast", "CastLike", "Concat", "Constant"),
    *("Flatten", "Gather", "Reshape", "Shape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
    *("ColumnCount", "Expand", "GatherElements", "Join", "LastRealPositions"),
}


class Cost(NamedTuple):
    fixed: int
    per_context_token: int = 0
    """What attention without a window adds for each token that it sees."""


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
            found.append(_cost(node, inputs))
            if node.op == "Reshape" and not _channels(flat := node.outputs[0]):
                seen_as[flat.name] = flat._replace(shape=inputs[0].shape)
    return found


def total(found: Iterable[Cost | None]) -> Cost:
    known = [cost for cost in found if cost is not None]
    return Cost(sum(c.fixed for c in known), sum(c.per_context_token for c in known))


def _cost(node: Node, inputs: list[Tensor]) -> Cost | None:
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
    """A multiply-add for each channel of the scores, and one for each of the result."""
    parts = [Cost(4 * channels * node.window) if node.window else Cost(0, 4 * channels)]
    if node.is_loop_attention:
        parts.append(Cost((_GATING + _BLENDING) * channels, 4 * channels))
    if node.op == "RotaryGroupAttention" or node.size("do_rotary"):
        # Its input is the query, the key and the value, of which the first two turn.
        parts.append(Cost(_ROTATING * (channels + _channels(node.inputs[0])) // 2))
    return total(parts)


def _product(node: Node, inputs: list[Tensor], matrices: list[Tensor]) -> Cost | None:
    x = next((tensor for tensor in inputs if tensor.role != "weight"), None)
    if x is None or x.dtype.startswith("int"):
        return Cost(0)  # a look-up
    # Scales and zero points are smaller than the matrix that they belong to.
    largest = max(matrices, key=lambda matrix: matrix.stored_bytes)
    count = sum(matrix.shape == largest.shape for matrix in matrices)
    if rows := node.size("row_count", "N"):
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
