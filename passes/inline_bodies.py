"""Replace our ops with their bodies.

Every block's bodies hold the same constants and work out the same masks, so equal nodes are made
once. onnx_ir's own inliner takes time quadratic in the number of calls.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from lowering.graph.editing import producer_of, take_over
from lowering.ops.catalog import OPS
from lowering.ops.record import DOMAIN
from lowering.ops.standard import attributes_of

_Values = Sequence[ir.Value | None]
_Copies = dict[ir.Value | None, ir.Value | None]
"""For each of a body's values, the one that stands for it in the graph."""


def inline_bodies(model: ir.Model, kept: Collection[str] = ()) -> None:
    """Replace each call of one of our ops with its body, except for the ops named in `kept`."""
    made: dict[Hashable, ir.Node] = {}
    for call in [
        node for node in model.graph if node.domain == DOMAIN and node.op_type not in kept
    ]:
        outputs = _expand(call, call.op_type, call.inputs, call.attributes, made, is_outermost=True)
        for new, old in zip(outputs, call.outputs, strict=True):
            new.type, new.shape = old.type, old.shape
        take_over(call, *outputs)
    model.functions.clear()
    if not kept:
        del model.opset_imports[DOMAIN]
    _resolve_casts(model)


def _resolve_casts(model: ir.Model) -> None:
    """Each literal in a body comes with a CastLike, which onnxruntime warns of and cannot fold."""
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for node in [node for node in model.graph if node.op_type == "CastLike"]:
        (source, like), (result,) = node.inputs, node.outputs
        if source is None or like is None or like.dtype is None:
            continue
        if source.dtype == like.dtype and not result.is_graph_output():
            result.replace_all_uses_with(source)
            model.graph.remove(node, safe=True)
        else:
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", like.dtype)
            node.resize_inputs(1)


def _expand(
    call: ir.Node,
    op_name: str,
    inputs: _Values,
    attributes: Mapping[str, ir.Attr],
    made: dict[Hashable, ir.Node],
    is_outermost: bool,
) -> list[ir.Value]:
    """Write an op's body in front of `call`, and return its outputs."""
    body = _body(op_name)
    attributes = {**body.attributes, **attributes}  # the body's are the defaults
    values: _Copies = dict(zip(body.inputs, inputs, strict=True))
    for node in _taken(body, values):
        operands = [values.get(value) for value in node.inputs]
        given = {name: _resolved(a, attributes) for name, a in node.attributes.items()}
        # The call's own outputs take its names, so no other call may share them.
        is_output = is_outermost and any(value.is_graph_output() for value in node.outputs)
        if node.domain == DOMAIN:
            results: _Values = _expand(call, node.op_type, operands, given, made, is_output)
        elif node.op_type == "Identity" and not is_output:
            results = operands
        else:
            key = (node.op_type, *operands, *map(_identity, given.values()), is_output and call)
            if key not in made:
                made[key] = _copy(node, operands, given, call)
            results = made[key].outputs
        values.update(zip(node.outputs, results, strict=True))
    return [value for output in body.outputs if (value := values[output]) is not None]


def _taken(nodes: Iterable[ir.Node], values: _Copies) -> Iterator[ir.Node]:
    """Give a body's nodes, with the branch that it takes in place of each If.

    The condition must be a cast attribute, whose copy is in `values` by then.
    """
    for node in nodes:
        if node.op_type != "If":
            yield node
            continue
        constant = producer_of(producer_of(values[node.inputs[0]]).inputs[0])
        (holds,) = attributes_of(constant).values()
        branch = node.attributes["then_branch" if holds else "else_branch"].as_graph()
        yield from _taken(branch, values)
        values.update(zip(node.outputs, map(values.get, branch.outputs), strict=True))


@cache
def _body(op_name: str) -> ir.Function:
    return OPS[op_name].function()


def _resolved(attribute: ir.Attr, given: Mapping[str, ir.Attr]) -> ir.Attr:
    if attribute.ref_attr_name is None:
        return attribute
    return ir.Attr(attribute.name, attribute.type, given[attribute.ref_attr_name].value)


def _identity(attribute: ir.Attr) -> Hashable:
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        return value.dtype, value.shape.numpy(), value.tobytes()
    return attribute.name, repr(value)


def _copy(node: ir.Node, inputs: _Values, given: Mapping[str, ir.Attr], call: ir.Node) -> ir.Node:
    copy = ir.Node(node.domain, node.op_type, inputs, given, num_outputs=len(node.outputs))
    copy.metadata_props.update(call.metadata_props)
    call.prepend(copy)
    assert call.graph is not None
    call.graph.opset_imports.setdefault(node.domain, 1)
    return copy
