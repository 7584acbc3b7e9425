"""What each weight is for. Parts declare it, so that nothing has to read it from a name."""

from enum import Enum, auto
from typing import NamedTuple


class Role(Enum):
    EMBEDDING = auto()
    HEAD = auto()
    """The matrix that gives the logits. In a tied model it is the embedding too."""
    QUERY = auto()
    KEY = auto()
    VALUE = auto()
    ATTENTION_OUTPUT = auto()
    ATTENTION_GATE = auto()
    GATE = auto()
    UP = auto()
    DOWN = auto()
    SIDE_INPUT = auto()
    """A matrix that brings anything else into the stream, such as a block's own embedding."""

    SCALE = auto()
    KEY_SCALE = auto()
    BIAS = auto()
    KEY_BIAS = auto()
    COEFFICIENTS = auto()
    """Any other small weight, such as a loop's gate."""

    @property
    def is_matrix(self) -> bool:
        """Whether a precision applies to it. The other weights are small, and stay in float32."""
        return not (self.is_scale or self in (Role.BIAS, Role.KEY_BIAS, Role.COEFFICIENTS))

    @property
    def is_scale(self) -> bool:
        return self in (Role.SCALE, Role.KEY_SCALE)


class Parameter(NamedTuple):
    """A weight as a part declares it."""

    name: str
    shape: tuple[int, ...]
    """A matrix is [out, in]."""
    role: Role
    block: int | None = None

    def in_block(self, block: int | None) -> "Parameter":
        """Give the parameter the name that it has in a block. None is outside the blocks."""
        if block is None:
            return self
        return Parameter(f"blocks.{block}.{self.name}", self.shape, self.role, block)
