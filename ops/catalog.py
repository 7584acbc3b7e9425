"""Every op of our domain, by name."""

import pkgutil
from importlib import import_module

import onnx_ir as ir

from lowering import ops
from lowering.ops.backward import backward
from lowering.ops.record import DOMAIN, Op

OPS = {
    record.name: record
    for _, name, _ in pkgutil.iter_modules(ops.__path__)
    if name != "catalog" and not name.startswith("liblowering")  # kernel libraries lie here too
    for record in vars(import_module(f"lowering.ops.{name}")).values()
    if isinstance(record, Op)
}
OPS |= {backward(op).name: backward(op) for op in OPS.values() if op.gradient}


def embed_bodies(model: ir.Model) -> None:
    """Give the model the body of each of our ops that it calls, directly or from another body."""
    model.functions.clear()

    def embed(caller: ir.Graph | ir.Function) -> None:
        for node in caller:
            if node.domain == DOMAIN and node.op_identifier() not in model.functions:
                function = OPS[node.op_type].function()
                embed(function)
                model.opset_imports.update(function.opset_imports | model.opset_imports)
                model.functions[function.identifier()] = function

    embed(model.graph)
