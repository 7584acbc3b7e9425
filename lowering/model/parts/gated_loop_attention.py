"""IQuest's attention, whose later loops blend their own window with the first loop's context."""

# ruff: noqa: RUF001 - the pictures are set with real signs and dashes

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from lowering.model.part import Label, Part, PartWriter
from lowering.model.parts.attention import Attention, attention_label
from lowering.model.parts.norm import Norm
from lowering.model.parts.projection import Projection
from lowering.weights.roles import Parameter, Role

GATING = Label("LoopGate", "g, for each token and head", kind="loop")
BLENDING = Label("GatedResidual", "g · global + (1 − g) · local", kind="loop")


@dataclass(frozen=True, kw_only=True)
class GatedLoopAttention(Attention):
    loop_window: int | None
    """The window of the local branch, in every loop after the first."""

    def gate_members(self) -> tuple[Part | Parameter, ...]:
        heads = self.query_head_count
        return (
            Parameter("loop_gate.weight", (heads, self.head_width), Role.COEFFICIENTS),
            Parameter("loop_gate.bias", (heads,), Role.COEFFICIENTS),
        )

    def members(self) -> Iterator[Part | Parameter]:
        yield from super().members()
        yield from self.gate_members()

    def attend(self, g: PartWriter, x: Value, query: Value, *heads: Value) -> Value:
        if g.loop == 0:
            return super().attend(g, x, query, *heads)
        g.label = attention_label("Local attention", self.loop_window, "loop_window")
        nearby = self.within(self.loop_window, g, query, *heads)
        g.label = attention_label("Global attention", None)
        everything = self.within(None, g, query, *g.first_heads[g.block])
        return self._blend(g, everything, nearby, g("Sigmoid", self.gate_logits(g, query)))

    def window_in(self, loop: int) -> int | None:
        return self.loop_window if loop else self.window

    def gate_logits(self, g: PartWriter, query: Value) -> Value:
        """Compute dot(query[h], weight[h]) + bias[h], for each token and head h."""
        g.label = GATING
        weight, bias = (g.weight(one) for one in self.gate_members() if isinstance(one, Parameter))
        products = g("Mul", self._by_head(g, query), weight)
        return g("Add", g("ReduceSum", products, g.integers(3), keepdims=0), bias)

    def _blend(self, g: PartWriter, a: Value, b: Value, gate: Value) -> Value:
        """Compute gate * a + (1 - gate) * b, head by head."""
        g.label = BLENDING
        share = g("Reshape", gate, g.integers(0, 0, self.query_head_count, 1))
        rest = g("Sub", g.constant("one", np.array(1, np.float32)), share)
        mixed = g("Add", g("Mul", share, self._by_head(g, a)), g("Mul", rest, self._by_head(g, b)))
        return g("Reshape", mixed, g.integers(0, 0, self.query_width))

    def _by_head(self, g: PartWriter, x: Value) -> Value:
        return g("Reshape", x, g.integers(0, 0, self.query_head_count, self.head_width))


@dataclass(frozen=True, kw_only=True)
class StreamGatedLoopAttention(GatedLoopAttention):
    """Its gate reads the block's input through a norm of its own, and not the query."""

    gate_norm: Norm

    def gate_members(self) -> tuple[Norm, Projection]:
        heads = self.query_head_count
        return self.gate_norm, Projection("loop_gate", Role.ATTENTION_GATE, self.width, heads, True)

    def gate_logits(self, g: PartWriter, query: Value) -> Value:
        g.label = GATING._replace(detail="g, from the block's input")
        return g.through(g.block_input, *self.gate_members())
