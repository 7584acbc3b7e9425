"""IQuest's attention, whose later loops blend their own window with the first loop's context."""

# ruff: noqa: RUF001 - the pictures are set with real signs and dashes

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from lowering.model.part import KVCache, Label, Part, PartWriter
from lowering.model.parts.attention import Attention, attention_label
from lowering.ops.model.attention import ATTENTION
from lowering.weights.roles import Parameter, Role

GATING = Label("LoopGate", "g, for each token and head", kind="loop")
BLENDING = Label("GatedResidual", "g · global + (1 − g) · local", kind="loop")


@dataclass(frozen=True, kw_only=True)
class GatedLoopAttention(Attention):
    loop_window: int | None
    """The window of the local branch, in every loop after the first."""

    def gate_parameters(self) -> tuple[Parameter, Parameter]:
        heads = self.query_head_count
        return (
            Parameter("loop_gate.weight", (heads, self.head_width), Role.COEFFICIENTS),
            Parameter("loop_gate.bias", (heads,), Role.COEFFICIENTS),
        )

    def members(self) -> Iterator[Part | Parameter]:
        yield from super().members()
        yield from self.gate_parameters()

    def attend(self, g: PartWriter, query: Value, keys: Value, values: Value) -> Value:
        if g.loop == 0:
            g.kept[g.block] = keys, values
            return super().attend(g, query, keys, values)
        g.label = attention_label("Local attention", self.loop_window, "loop_window")
        nearby = g(ATTENTION, query, keys, values, g.mask, window=self.loop_window or 0)
        g.label = attention_label("Global attention", None)
        everything = g(ATTENTION, query, *g.kept[g.block], g.mask, window=0)
        return self._blend(g, everything, nearby, self._gate(g, query))

    def caches(self, loop: int) -> Iterator[KVCache]:
        for cache in super().caches(loop):
            yield cache._replace(window=self.loop_window) if loop else cache

    def _gate(self, g: PartWriter, query: Value) -> Value:
        """Compute sigmoid(dot(query[h], weight[h]) + bias[h]), for each token and head h."""
        g.label = GATING
        weight, bias = self.gate_parameters()
        products = g("Mul", self._by_head(g, query), g.weight(weight))
        dots = g("ReduceSum", products, g.integers(3), keepdims=0)
        return g("Sigmoid", g("Add", dots, g.weight(bias)))

    def _blend(self, g: PartWriter, a: Value, b: Value, gate: Value) -> Value:
        """Compute gate * a + (1 - gate) * b, head by head."""
        g.label = BLENDING
        share = g("Reshape", gate, g.integers(0, 0, self.query_head_count, 1))
        rest = g("Sub", g.constant("one", np.array(1, np.float32)), share)
        mixed = g("Add", g("Mul", share, self._by_head(g, a)), g("Mul", rest, self._by_head(g, b)))
        return g("Reshape", mixed, g.integers(0, 0, self.query_head_count * self.head_width))

    def _by_head(self, g: PartWriter, x: Value) -> Value:
        return g("Reshape", x, g.integers(0, 0, self.query_head_count, self.head_width))
