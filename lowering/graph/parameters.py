"""A graph's initializers carry what their parts declared of them, for the passes to read."""

import onnx_ir as ir

from lowering.weights.roles import Parameter, Role

_KEY = "parameter"


def declare(value: ir.Value, parameter: Parameter) -> None:
    """Record what an initializer is. Of two parts that share it, the later one decides."""
    value.meta[_KEY] = parameter


def role_of(value: ir.Value | None) -> Role | None:
    """Give a weight's role, or None for a value that is computed or that a pass made."""
    parameter: Parameter | None = value.meta.get(_KEY) if value else None
    return parameter.role if parameter else None


def parameters(graph: ir.Graph) -> dict[ir.Value, Parameter]:
    return {value: value.meta[_KEY] for value in graph.initializers.values() if _KEY in value.meta}
