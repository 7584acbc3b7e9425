"""Replace each of our ops with its body, so that none of them is left."""

import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass, InlinePass

from lowering.ops.catalog import embed_bodies
from lowering.ops.record import DOMAIN


def inline_bodies(model: ir.Model) -> None:
    embed_bodies(model)
    InlinePass()(model)
    del model.opset_imports[DOMAIN]
    # Every block's body works out the same mask and holds the same constants.
    CommonSubexpressionEliminationPass()(model)
