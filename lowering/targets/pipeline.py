"""Run a target's passes on the builder's graph, and make the result ready to write."""

import inspect
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from lowering.choices import Precision
from lowering.graph.editing import set_type
from lowering.ops.catalog import embed_bodies
from lowering.ops.record import Type
from lowering.ops.standard import type_of
from lowering.passes.checks.verify_graph import verify_domains, verify_graph, verify_ops
from lowering.passes.inline_bodies import inline_bodies
from lowering.passes.weights.encode_weights import Encoding
from lowering.quantizer.rounding import Quantizer, rounded_matrices
from lowering.targets.target import Target


class Stage(NamedTuple):
    name: str
    summary: str


def stages(
    model: ir.Model, target: Target, precision: Precision, quantizer: Quantizer = rounded_matrices
) -> Iterator[Stage]:
    """Run the passes one at a time, and yield each one's name and summary when it is done."""
    for rewrite in target.passes(Encoding(precision, quantizer)):
        rewrite(model)
        module = inspect.getmodule(getattr(rewrite, "func", rewrite))
        assert module is not None
        yield Stage(module.__name__.rpartition(".")[2], (module.__doc__ or "").partition("\n")[0])


def lower(
    model: ir.Model, target: Target, precision: Precision, quantizer: Quantizer = rounded_matrices
) -> None:
    """Run every pass, verifying the graph after each. It is then in the target's legal ops."""
    for _ in stages(model, target, precision, quantizer):
        verify_graph(model)
    verify_ops(model, target.legal_ops)


def finish(model: ir.Model, target: Target) -> None:
    """Turn a lowered graph into the one that is written, with each of our ops kept or inlined."""
    if target.kept_ops != target.legal_ops:
        inline_bodies(model, {op.name for op in target.kept_ops})
    embed_bodies(model)
    ir.passes.Sequential(RemoveUnusedNodesPass(), NameFixPass())(model)
    verify_domains(model, target.foreign_domains)
    if "logit_count" in model.graph.initializers:
        # genai takes last-position logits only if they are declared so. More can be asked for.
        logits = type_of(model.graph.outputs[0])
        set_type(model.graph.outputs[0], Type(logits.dtype, (logits.shape[0], 1, logits.width)))
