"""The parts of a normalized GPT, whose residual stream is kept at a length of 1."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_ir import Value

from lowering.model.part import Label, Part, PartWriter
from lowering.model.parts.attention import Attention
from lowering.model.parts.block import Block
from lowering.model.parts.feed_forward import GatedFeedForward
from lowering.model.parts.norm import FixedNorm, Gain
from lowering.model.parts.projection import Projection
from lowering.weights.roles import Parameter, Role


@dataclass(frozen=True, kw_only=True)
class SteppingBlock(Block):
    """Each branch moves the normalized stream a learned share of the way to its own result."""

    steps: tuple[Gain, Gain]

    def members(self) -> Iterator[Part]:
        yield from super().members()
        yield from self.steps

    def build(self, g: PartWriter, x: Value) -> Value:
        for (norm, part, result_norm), step in zip(self.branches(), self.steps, strict=True):
            g.label = part.label
            x = g.through(x, norm)
            if part is self.attention:
                x.name = f"loops.{g.loop}.blocks.{g.block}.stream"  # the viewer draws no residual
            x = g("Add", x, step.build(g, g("Sub", g.through(x, part, result_norm), x)))
        return x


@dataclass(frozen=True, kw_only=True)
class OutputGatedAttention(Attention):
    """Each channel of the mixed values has a gate, and the gated whole is normalized."""

    gated_norm: FixedNorm

    def gate(self) -> tuple[Projection, Gain]:
        return (
            Projection("attention.gate", Role.ATTENTION_GATE, self.width, self.query_width),
            Gain("attention.gate_gain", self.query_width),
        )

    def members(self) -> Iterator[Part | Parameter]:
        yield from super().members()
        yield from (*self.gate(), self.gated_norm)

    def attend(self, g: PartWriter, x: Value, query: Value, *heads: Value) -> Value:
        opening = g.through(x, *self.gate())
        attended = super().attend(g, x, query, *heads)
        return self.gated_norm.build(g, g("Mul", attended, g("Sigmoid", opening)))


@dataclass(frozen=True, kw_only=True)
class NormalizedFeedForward(GatedFeedForward):
    """Gate and up each have a gain, and their product is normalized."""

    hidden_norm: FixedNorm

    def gains(self) -> tuple[Gain, ...]:
        return tuple(Gain(f"feed_forward.{n}_gain", self.hidden_width) for n in ("gate", "up"))

    def members(self) -> Iterator[Part]:
        yield from super().members()
        yield from (*self.gains(), self.hidden_norm)

    def open(self, g: PartWriter, gate: Value, up: Value) -> Value:
        gate_gain, up_gain = self.gains()
        opened = super().open(g, gate_gain.build(g, gate), up_gain.build(g, up))
        return self.hidden_norm.build(g, opened)


@dataclass(frozen=True)
class Reinjection(Part):
    """Before each loop: the normalized stream, plus what that was before the first loop."""

    norm: FixedNorm

    def members(self) -> Iterator[Part]:
        yield self.norm

    def build(self, g: PartWriter, x: Value) -> Value:
        normalized = self.norm.build(g, x)
        return g("Add", normalized, *g.kept.setdefault(self, (normalized,)))

    @property
    def label(self) -> Label:
        return Label("Reinjection", "adds the first loop's input", ("model_width",), "loop")

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "between loops", "the first loop's input is added again"
