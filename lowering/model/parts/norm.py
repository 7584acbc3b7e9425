"""Norms, and learned factors for each channel."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_ir import Value

from lowering.model.part import Label, Part, PartWriter
from lowering.ops.model.rowwise import RMS_NORM
from lowering.weights.roles import Parameter, Role


@dataclass(frozen=True)
class Norm(Part):
    """RMSNorm of each run of `width` channels: the whole token, or each of its heads."""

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


@dataclass(frozen=True)
class FixedNorm(Part):
    """The same with no weight: one number is the scale of every channel."""

    width: int
    epsilon: float
    scale: float = 1

    @classmethod
    def to_unit_length(cls, width: int, epsilon: float) -> "FixedNorm":
        """Make the L2 norm, whose epsilon is added to the sum of squares."""
        return cls(width, epsilon / width, width**-0.5)

    def members(self) -> Iterator[Parameter]:
        yield from ()

    def build(self, g: PartWriter, x: Value) -> Value:
        return g(RMS_NORM, x, g.filled(self.width, self.scale), epsilon=self.epsilon)


AnyNorm = Norm | FixedNorm


@dataclass(frozen=True)
class Gain(Part):
    """A learned factor for each channel. With a width of 1, they all share it."""

    name: str
    width: int

    def members(self) -> Iterator[Parameter]:
        yield Parameter(f"{self.name}.scale", (self.width,), Role.SCALE)

    def build(self, g: PartWriter, x: Value) -> Value:
        return g("Mul", x, *map(g.weight, self.members()))
