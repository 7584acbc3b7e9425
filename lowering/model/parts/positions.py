"""The ways in which queries and keys depend on their positions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from lowering.graph.editing import add_optional_input
from lowering.model.part import Part, PartWriter
from lowering.ops.model.position_terms import ANGLES_BY_LENGTH, PERIOD_VALUE
from lowering.ops.model.positions import ROTARY_TABLE
from lowering.ops.model.rowwise import PARTIAL_ROTARY, ROTARY
from lowering.ops.record import Type
from lowering.ops.standard import type_of
from lowering.rope import LongRopeScaling, RopeScaling, rotary_frequencies


@dataclass(frozen=True)
class Rope(Part):
    """It turns pairs of each head's channels by angles that grow with the position."""

    head_width: int
    theta: float
    scaling: RopeScaling | None = None
    turned_share: float = 1
    """Only this much of a head turns, from its first channel on."""

    @property
    def turned(self) -> int:
        return int(self.head_width * self.turned_share)

    @property
    def switch(self) -> int | None:
        """The length past which a sequence has other angles, for all its tokens."""
        return self.scaling.original_context if isinstance(self.scaling, LongRopeScaling) else None

    def members(self) -> Iterator[Part]:
        yield from ()

    def build(self, g: PartWriter, x: Value) -> Value:
        angles, heads = g.once(self, self._angles), type_of(x).width // self.head_width
        if self.turned == self.head_width:
            return g(ROTARY, x, *angles, head_count=heads)
        return g(PARTIAL_ROTARY, x, *angles, head_count=heads, turned=self.turned)

    def facts(self) -> Iterator[tuple[str, str]]:
        if self.switch:
            yield "rope", f"other frequencies past {self.switch} tokens"

    def _angles(self, g: PartWriter) -> tuple[Value, ...]:
        short = self._table(g, long=False)
        if not self.switch:
            return short
        any_shape = Type(ir.DataType.INT64, ("batch_or_1", "tokens_or_1"))
        lengths = add_optional_input(
            g.graph, "final_lengths", np.zeros((1, 1), np.int64), any_shape
        )
        tables = *short, *self._table(g, long=True)
        chosen = g.node(ANGLES_BY_LENGTH, g.positions, lengths, *tables, switch=self.switch)
        return tuple(chosen.outputs)

    def _table(self, g: PartWriter, long: bool) -> tuple[Value, ...]:
        speeds, amplitude = rotary_frequencies(self.turned, self.theta, self.scaling, long)
        frequencies = g.new_constant("rotary_frequencies", speeds)
        table = g.node(ROTARY_TABLE, g.positions, frequencies, amplitude=float(amplitude))
        return tuple(table.outputs)


@dataclass(frozen=True)
class PositionGrowth(Part):
    """It multiplies by 1 + rate * ln(1 + the whole periods before the position)."""

    rate: float
    period: int
    maximum_context: int

    def members(self) -> Iterator[Part]:
        yield from ()

    def build(self, g: PartWriter, x: Value) -> Value:
        return g("Mul", x, *g.once(self, self._factors))

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "multipliers", f"queries grow after each {self.period} tokens"

    def _factors(self, g: PartWriter) -> tuple[Value]:
        periods = np.arange(math.ceil(self.maximum_context / self.period))
        factors = g.new_constant(
            "query_growth", (1 + self.rate * np.log1p(periods)).astype(np.float32)
        )
        return (g(PERIOD_VALUE, g.positions, factors, period=self.period),)
