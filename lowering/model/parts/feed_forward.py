"""The gated feed-forward network, down(activation(gate(x)) * up(x))."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_ir import Value

from lowering.model.part import Label, Part, PartWriter
from lowering.model.parts.projection import Projection
from lowering.ops.model.rowwise import GEGLU, SWIGLU
from lowering.weights.roles import Role


@dataclass(frozen=True)
class GatedFeedForward(Part):
    width: int
    hidden_width: int
    biased: bool = False
    gelu: bool = False
    """Whether the activation is GELU in its tanh form, and not SiLU."""

    def projections(self) -> tuple[Projection, Projection, Projection]:
        width, hidden = self.width, self.hidden_width
        return (
            Projection("feed_forward.gate", Role.GATE, width, hidden, self.biased),
            Projection("feed_forward.up", Role.UP, width, hidden, self.biased),
            Projection("feed_forward.down", Role.DOWN, hidden, width, self.biased),
        )

    def members(self) -> Iterator[Part]:
        yield from self.projections()

    def build(self, g: PartWriter, x: Value) -> Value:
        gate, up, down = self.projections()
        return down.build(g, self.open(g, gate.build(g, x), up.build(g, x)))

    def open(self, g: PartWriter, gate: Value, up: Value) -> Value:
        return g(GEGLU if self.gelu else SWIGLU, gate, up)

    @property
    def label(self) -> Label:
        fields = "model_width", "feed_forward_width", "rms_norm_epsilon"
        unit = "GeGLU" if self.gelu else "SwiGLU"
        return Label("Feed-forward", f"{unit} of {self.hidden_width}, plus residual", fields)

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "width", f"feed-forward {self.hidden_width}"
