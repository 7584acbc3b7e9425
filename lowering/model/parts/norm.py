"""RMSNorm with a learned scale."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_ir import Value

from lowering.model.part import Label, Part, PartWriter
from lowering.ops.model.rowwise import RMS_NORM
from lowering.weights.roles import Parameter, Role


@dataclass(frozen=True)
class Norm(Part):
    """It normalizes each run of `width` channels: the whole token, or each of its heads."""

    name: str
    width: int
    epsilon: float
    role: Role = Role.SCALE

    def members(self) -> Iterator[Parameter]:
        yield Parameter(f"{self.name}.scale", (self.width,), self.role)

    def build(self, g: PartWriter, x: Value) -> Value:
        return g(RMS_NORM, x, *map(g.weight, self.members()), epsilon=self.epsilon)

    @property
    def label(self) -> Label:
        return Label("RMSNorm", self.name, ("model_width", "rms_norm_epsilon"))
