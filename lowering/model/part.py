"""What every part of a model does, and the writer that it builds its nodes with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from string import digits
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir import Value

from lowering.graph.editing import shared_initializer
from lowering.graph.parameters import declare
from lowering.graph.writer import GraphWriter
from lowering.ops.record import Op
from lowering.weights.lazy import Weight, WeightTensor
from lowering.weights.roles import Parameter

LABEL = "label"
"""The key of a node's Label in its `meta`, which no file stores."""


class Label(NamedTuple):
    """A box in the picture of a model. It stands for all the nodes that are built under it."""

    title: str
    detail: str = ""
    fields: tuple[str, ...] = ()
    """The spec's fields that shape it. The box is marked when one of them is at fault."""
    kind: Literal["op", "attention", "loop"] = "op"


class KVCache(NamedTuple):
    head_count: int
    head_width: int
    window: int | None
    """How many tokens a query sees, itself included. None is the whole context."""

    @property
    def slot_values(self) -> int:
        """How many numbers one token's keys and values are."""
        return 2 * self.head_count * self.head_width


class Part(ABC):
    """A piece of a model. Each is a frozen dataclass of its sizes and settings."""

    @abstractmethod
    def members(self) -> Iterator["Part | Parameter"]:
        """Declare the part's own weights, and the smaller parts that it is made of."""

    @abstractmethod
    def build(self, g: "PartWriter", x: Value) -> Value:
        """Add the nodes that compute the part's output from its input."""

    @property
    def label(self) -> Label:
        """The box that the part begins in. `build` sets `g.label` to go on in another."""
        return Label(type(self).__name__)

    def facts(self) -> Iterator[tuple[str, str]]:
        """Give the headings and the words that `lowering check` prints for the part."""
        yield from ()

    def caches(self, loop: int) -> Iterator[KVCache]:
        """Give the caches that the part writes in a loop."""
        yield from ()

    def walk(self) -> Iterator["Part | Parameter"]:
        """Give the part, its members, their members, and so on."""
        yield self
        for member in self.members():
            yield from member.walk() if isinstance(member, Part) else [member]


class PartWriter(GraphWriter):
    """A decoder's graph in the making, with the inputs and tables that all its parts share."""

    def __init__(self, name: str, weights: Mapping[str, Weight]) -> None:
        super().__init__(name)
        self.ids = self.input("input_ids", "batch", "tokens")
        self.mask = self.input("attention_mask", "batch", "columns")
        self.positions = self.input("position_ids", "batch", "tokens")
        self.loop = 0
        self.block: int | None = None
        self.label: Label | None = None
        self.embedded: Value
        self.block_input: Value
        self.first_heads: dict[int | None, tuple[Value, ...]] = {}
        """By block, the keys and values of its first visit."""
        self.kept: dict[Part, tuple[Value, ...]] = {}
        """What a part has left for later ones."""
        self._weights = weights

    def node(self, op: Op | str, *inputs: Value, **attributes: Any) -> ir.Node:
        """Add a node that records the loop, the block and the label being written."""
        node = super().node(op, *inputs, **attributes)
        node.meta[LABEL] = self.label
        if self.block is not None:
            node.metadata_props.update(loop=str(self.loop), block=str(self.block))
        return node

    def part(self, part: Part, x: Value) -> Value:
        """Build a part in a box of its own."""
        self.label = part.label
        return part.build(self, x)

    def through(self, x: Value, *parts: Part | None) -> Value:
        """Build each of the parts that is there, on the result of the one before."""
        for part in present(*parts):
            x = part.build(self, x)
        return x

    def weight(self, parameter: Parameter) -> Value:
        """Give a declared weight: a matrix in its stored type, and any other as float32."""
        parameter = parameter.in_block(self.block)
        weight = self._weights[parameter.name]
        tensor = WeightTensor(weight if parameter.role.is_matrix else weight.widened())
        declare(value := shared_initializer(self.graph, parameter.name, tensor), parameter)
        return value

    def times(self, x: Value, factor: float) -> Value:
        """Multiply by a constant. A factor of 1 adds no node."""
        if factor == 1:
            return x
        return self("Mul", x, self.constant(_name("factor", factor), np.array(factor, np.float32)))

    def filled(self, width: int, number: float) -> Value:
        """Give a vector that holds one number. Passes can read it as they do a weight."""
        vector = Weight.computed((width,), lambda: np.full(width, number, np.float32))
        return shared_initializer(self.graph, _name("filled", width, number), WeightTensor(vector))

    def new_constant(self, name: str, values: NDArray[Any]) -> Value:
        """Add a constant, with a number after its name if others have that name."""
        count = sum(other.rstrip(digits) == name for other in self.graph.initializers)
        return self.constant(f"{name}{count or ''}", values)

    def once(
        self, part: Part, make: Callable[["PartWriter"], tuple[Value, ...]]
    ) -> tuple[Value, ...]:
        """Give what equal parts work out from the inputs alone. It is built ahead of all blocks."""
        if part not in self.kept:
            first, known = self.graph[0], len(self.graph)
            place, self.block, self.label = (self.block, self.label), None, None
            self.kept[part] = make(self)
            self.block, self.label = place
            first.prepend(list(self.graph)[known:])
        return self.kept[part]


def present(*parts: Part | None) -> Iterator[Part]:
    """Leave out the optional parts that a model does not have."""
    return filter(None, parts)


def _name(kind: str, *numbers: float) -> str:
    return f"{kind}[{' '.join(map(repr, numbers))}]".replace(".", ",")  # only a weight's has a dot
