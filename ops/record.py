"""An op is one record. Its body, in standard ONNX ops, is both its signature and its definition."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxscript
from numpy.typing import NDArray
from onnx import FunctionProto
from onnxscript.onnx_opset import opset24
from onnxscript.values import Opset

from lowering.ops.traits import Cost, Reach

DOMAIN = "ai.lowering"
OPSET_IMPORTS = {"": 24, DOMAIN: 1}
IR_VERSION = 11

# A body is parsed, never run as Python, so the type checker has nothing to say about its values.
op: Any = opset24
own: Any = Opset(DOMAIN, OPSET_IMPORTS[DOMAIN])
if TYPE_CHECKING:
    Tensor = Any
else:
    Tensor = onnxscript.onnx_types.TensorType

Dimension = int | str
"""A size, or the name of one that is known only at run time."""


class Type(NamedTuple):
    dtype: ir.DataType
    shape: tuple[Dimension, ...]

    @property
    def width(self) -> int:
        """The last dimension, which is always known."""
        return int(self.shape[-1])

    def with_width(self, width: int) -> "Type":
        return Type(self.dtype, (*self.shape[:-1], width))


class ShapeError(Exception):
    """A node's inputs do not fit its op. Specs are validated first, so this is our bug."""


def require(condition: object, expectation: str) -> None:
    if not condition:
        raise ShapeError(expectation)


@dataclass(frozen=True)
class Case:
    """The inputs and attributes of one call."""

    inputs: Sequence[NDArray[Any]]
    attributes: Mapping[str, int | float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Op:
    body: Callable[..., Any]
    rule: Callable[..., Type | list[Type]]
    """The body's parameters, with a Type for each tensor -> the outputs' Types."""
    sample: Callable[[np.random.Generator], Case]
    """Draws a valid call, odd sizes included."""
    _: KW_ONLY
    version: int
    """It rises when the op's meaning or layout changes, so that no kernel misreads an old node.

    onnxruntime finds a kernel by name alone, so version 2 of `Rotary` has the body `RotaryV2`.
    """
    reach: Reach
    matrices: tuple[str, ...]
    """The parameters that are weight matrices, which the export's precision applies to."""
    cost: Callable[..., Cost]
    """Takes what `rule` takes."""
    kernels: frozenset[str] = frozenset()
    """The providers on which our library has a kernel for it."""
    gradient: Callable[..., Any] | None = None
    """A body of `d`, the loss's gradient for the output, and then the op's own parameters.

    It returns the gradients for the op's float inputs, in order, and may stop before the last.
    What it works out again from the inputs takes its shape from `d`. A runtime then cannot do that
    work during the forward pass, and hold the results of every block at once.
    """

    def __post_init__(self) -> None:
        named = re.search(r"V(\d+)$", self.name)
        if self.version != (int(named[1]) if named else 1):
            raise ValueError(
                f"the name {self.name} does not say that its version is {self.version}"
            )

    @property
    def name(self) -> str:
        return self.body.__name__

    def places(self, parameters: Sequence[str]) -> list[int]:
        """Return where these parameters of the body stand among a node's inputs."""
        return [_parameters(self.body).index(name) for name in parameters]

    def function(self) -> ir.Function:
        """A fresh copy of the body, to embed in a model."""
        function = ir.serde.deserialize_function(_parsed(self.body))
        function.opset_imports.update(OPSET_IMPORTS)  # onnxscript misses those of a branch's nodes
        return function


@cache
def _parameters(body: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(body).parameters)


@cache
def _parsed(body: Callable[..., Any]) -> FunctionProto:
    return onnxscript.script(own, default_opset=op)(body).to_function_proto()


CPU, CUDA = frozenset({"cpu"}), frozenset({"cuda"})
