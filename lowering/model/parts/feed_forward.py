"""The gated feed-forward network, down(silu(gate(x)) * up(x))."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_ir import Value

from lowering.model.part import Label, Part, PartWriter
from lowering.model.parts.projection import Projection
from lowering.ops.model.rowwise import SWIGLU
from lowering.weights.roles import Role


@dataclass(frozen=True)
class GatedFeedForward(Part):
    width: int
    hidden_width: int
    biased: bool = False

    def members(self) -> Iterator[Projection]:
        width, hidden = self.width, self.hidden_width
        yield Projection("feed_forward.gate", Role.GATE, width, hidden, self.biased)
        yield Projection("feed_forward.up", Role.UP, width, hidden, self.biased)
        yield Projection("feed_forward.down", Role.DOWN, hidden, width, self.biased)

    def build(self, g: PartWriter, x: Value) -> Value:
        gate, up, down = self.members()
        return down.build(g, g(SWIGLU, gate.build(g, x), up.build(g, x)))

    @property
    def label(self) -> Label:
        fields = "model_width", "feed_forward_width", "rms_norm_epsilon"
        return Label("Feed-forward", f"SwiGLU of {self.hidden_width}, plus residual", fields)

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "width", f"feed-forward {self.hidden_width}"
