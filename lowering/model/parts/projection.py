"""A product with a matrix, and perhaps a bias."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_ir import Value

from lowering.model.part import Part, PartWriter
from lowering.ops.model.linear import LINEAR
from lowering.weights.roles import Parameter, Role


@dataclass(frozen=True)
class Projection(Part):
    name: str
    role: Role
    input_width: int
    output_width: int
    biased: bool = False

    def members(self) -> Iterator[Parameter]:
        yield Parameter(f"{self.name}.weight", (self.output_width, self.input_width), self.role)
        if self.biased:
            role = Role.KEY_BIAS if self.role is Role.KEY else Role.BIAS
            yield Parameter(f"{self.name}.bias", (self.output_width,), role)

    def build(self, g: PartWriter, x: Value) -> Value:
        matrix, *bias = map(g.weight, self.members())
        y = g(LINEAR, x, matrix)
        return g("Add", y, *bias) if bias else y
