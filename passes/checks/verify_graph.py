"""Check that each node's types follow from its op's rule, and that a target's ops are legal."""

from collections.abc import Set

import onnx_ir as ir

from lowering.graph.types import inferred_types
from lowering.ops.catalog import record_of
from lowering.ops.record import DOMAIN, Op, ShapeError, require
from lowering.ops.standard import type_of


def verify_graph(model: ir.Model) -> None:
    graph = model.graph
    defined = {*graph.inputs, *graph.initializers.values()}
    for node in graph:
        require(defined.issuperset(node.inputs), f"{node.name} reads a value before it is made")
        declared, inferred = list(map(type_of, node.outputs)), inferred_types(node)
        if declared != inferred:
            raise ShapeError(f"{node.name} is declared as {declared}, but gives {inferred}")
        defined.update(node.outputs)
    require(defined.issuperset(graph.outputs), "an output is never made")


def verify_ops(model: ir.Model, legal: Set[Op]) -> None:
    """Check that the passes have left only those of our ops that the target takes."""
    left = {op.name for node in model.graph if (op := record_of(node)) and op not in legal}
    require(not left, f"only the target's legal ops, and not {', '.join(sorted(left))}")


def verify_domains(model: ir.Model, foreign: Set[str]) -> None:
    """Check that the graph and the bodies call no domain that the target's runtimes lack."""
    nodes = (node for holder in (model.graph, *model.functions.values()) for node in holder)
    others = {node.domain for node in nodes} - {"", DOMAIN, *foreign}
    require(not others, f"only the target's domains, and not {', '.join(sorted(others))}")
