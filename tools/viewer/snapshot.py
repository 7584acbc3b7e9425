"""A graph frozen as plain data, since each pass changes the real one in place."""

import reprlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

import onnx_ir as ir

from lowering.model.part import LABEL, Label
from lowering.weights.lazy import WeightTensor

Role = Literal["weight", "constant", "input", "computed"]
Attribute = int | float | str


class Place(NamedTuple):
    loop: int
    block: int


class Tensor(NamedTuple):
    name: str
    role: Role
    dtype: str
    shape: tuple[int | str, ...] | None
    stored_bytes: int

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def is_block_output(self) -> bool:
        """The embedding's output counts, as the first block's input."""
        return self.role == "computed" and self.name.endswith(".output")

    @property
    def is_stream(self) -> bool:
        """Whether it is the residual stream as a block takes it up."""
        return self.is_block_output or (self.role == "computed" and self.name.endswith(".stream"))


class Node(NamedTuple):
    name: str
    op: str
    domain: str
    place: Place | None
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attributes: tuple[tuple[str, Attribute], ...]
    context: int | None = None
    """The model's, where the graph records it."""
    label: Label | None = None
    """What the part that built it calls it. A pass's nodes have none."""

    @property
    def weights(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor.role == "weight"]

    @property
    def is_attention(self) -> bool:
        return self.op.endswith("Attention")

    @property
    def window(self) -> int | None:
        """None if it sees the whole context, as it does through a window that long."""
        window = self.size("window", "local_window_size")
        return None if window == self.context else window

    @property
    def is_loop_attention(self) -> bool:
        return self.op == "LoopAttention"

    @property
    def casts_weight(self) -> bool:
        return self.op == "Cast" and bool(self.weights)

    def size(self, *names: str) -> int | None:
        """The first of these attributes that is a positive whole number."""
        found = (value for name, value in self.attributes if name in names)
        return next((value for value in found if isinstance(value, int) and value > 0), None)


@dataclass(frozen=True)
class Step:
    """The graph as a pass left it. A node keeps its name from step to step."""

    name: str
    summary: str
    nodes: tuple[Node, ...]


def snapshot(model: ir.Model, name: str, summary: str) -> Step:
    tensors: dict[ir.Value | None, Tensor] = {None: Tensor("", "constant", "absent", None, 0)}

    def tensor(value: ir.Value | None) -> Tensor:
        if value is not None and value not in tensors:
            tensors[value] = _tensor(value)
        return tensors[value]

    context = model.graph.metadata_props.get("maximum_context", "")
    nodes = (
        Node(
            node.name or f"maker of {node.outputs[0].name}",
            node.op_type,
            node.domain,
            _place(node),
            tuple(map(tensor, node.inputs)),
            tuple(map(tensor, node.outputs)),
            tuple([(key, _attribute(given)) for key, given in node.attributes.items()]),
            int(context) if context.isdecimal() else None,
            node.meta.get(LABEL),
        )
        for node in model.graph
    )
    return Step(name, summary, tuple(nodes))


def _place(node: ir.Node) -> Place | None:
    loop, block = node.metadata_props.get("loop", ""), node.metadata_props.get("block", "")
    return Place(int(loop), int(block)) if loop.isdecimal() and block.isdecimal() else None


def _tensor(value: ir.Value) -> Tensor:
    name, stored, dtype, shape = value.name or "", value.const_value, value.dtype, value.shape
    role: Role = "computed"
    if value.is_graph_input():
        role = "input"
    elif stored is not None:
        role = "weight" if "." in name else "constant"  # a weight is named module.part
    dimensions = None if shape is None else tuple(map(_dimension, shape.dims))
    weight = stored.weight if isinstance(stored, WeightTensor) else None
    if weight and (codes := weight.quantization or weight.rotation):
        return Tensor(name, role, f"{codes.layout.bits}-bit", dimensions, weight.nbytes)
    kind = "?" if dtype is None else _TYPE_NAMES[dtype]
    return Tensor(name, role, kind, dimensions, 0 if stored is None else stored.nbytes)


_TYPE_NAMES = {dtype: dtype.name.lower() for dtype in ir.DataType} | {ir.DataType.FLOAT: "float32"}


def _dimension(size: int | ir.SymbolicDim) -> int | str:
    return size if isinstance(size, int) else size.value or "?"


def _attribute(attribute: ir.Attr) -> Attribute:
    value = attribute.value
    if isinstance(value, ir.Tensor | ir.serde.TensorProtoTensor):
        return reprlib.repr(value.numpy().tolist())
    if isinstance(value, float):
        return f"{value:.6g}"  # a file holds float32, which must not look like a change
    return value if isinstance(value, int | str) else reprlib.repr(value)
