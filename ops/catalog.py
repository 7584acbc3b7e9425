"""Every op of our domain, by name."""

import pkgutil
from collections.abc import Iterable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from lowering.ops import cache, cpu, model, onnxruntime
from lowering.ops.backward import backward
from lowering.ops.record import DOMAIN, IR_VERSION, OPSET_IMPORTS, Op


def _ops_in(level: ModuleType) -> frozenset[Op]:
    """Find the records whose bodies stand in a folder's modules."""
    found = pkgutil.iter_modules(level.__path__, f"{level.__name__}.")
    return frozenset(
        record
        for module in found
        for record in vars(import_module(module.name)).values()
        if isinstance(record, Op) and record.body.__module__ == module.name
    )


MODEL_OPS, CACHE_OPS, CPU_OPS, ONNXRUNTIME_OPS = map(_ops_in, (model, cache, cpu, onnxruntime))
_FORWARD = MODEL_OPS | CACHE_OPS | CPU_OPS | ONNXRUNTIME_OPS
_BACKWARD = {backward(op) for op in _FORWARD if op.gradient}
OPS = {op.name: op for op in sorted(_FORWARD | _BACKWARD, key=lambda op: op.name)}


def record_of(node: ir.Node) -> Op | None:
    """Return the record of a node's op, or None if the op is not ours."""
    return OPS[node.op_type] if node.domain == DOMAIN else None


def embed_bodies(model: ir.Model) -> None:
    """Give the model the body of each of our ops that it calls, directly or from another body."""
    model.functions.clear()

    def embed(caller: ir.Graph | ir.Function) -> None:
        for node in caller.all_nodes():
            if node.domain == DOMAIN and node.op_identifier() not in model.functions:
                function = OPS[node.op_type].function()
                embed(function)
                model.functions[function.identifier()] = function

    embed(model.graph)


def one_node_model(
    domain: str,
    op_name: str,
    arrays: Iterable[NDArray[Any]],
    attributes: Mapping[str, Any],
    output_types: Iterable[ir.DataType | None],
) -> ir.Model:
    """Its inputs are in0, in1 and so on. It declares no shapes, and holds no body yet."""
    inputs = [ir.val(f"in{i}", ir.DataType.from_numpy(x.dtype)) for i, x in enumerate(arrays)]
    outputs = [ir.val(f"out{i}", dtype) for i, dtype in enumerate(output_types)]
    node = ir.node(op_name, inputs, attributes, domain=domain, outputs=outputs)
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports=dict(OPSET_IMPORTS), name="node")
    return ir.Model(graph, ir_version=IR_VERSION)
