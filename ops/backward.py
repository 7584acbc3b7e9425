"""A gradient body as an op of its own. Its shape rule and its samples follow from the op's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import onnx_ir as ir
from numpy.random import Generator

from lowering.ops.record import Case, Op, Type, require
from lowering.ops.samples import normal
from lowering.ops.traits import EVERY_TOKEN, Cost, total


def differentiated(forward: Op, inputs: Sequence[Type]) -> list[int]:
    """The places of the inputs that the op's gradient body answers for."""
    floats = [place for place, given in enumerate(inputs) if given.dtype.is_floating_point()]
    return floats[: _output_count(forward)]


@cache
def backward(forward: Op) -> Op:
    assert forward.gradient, f"{forward.name} has no gradient rule"

    def rule(d: Type, *inputs: Type, **attributes: Any) -> list[Type]:
        require(d == forward.rule(*inputs, **attributes), "d is like the op's output")
        return [Type(d.dtype, inputs[place].shape) for place in differentiated(forward, inputs)]

    def sample(random: Generator) -> Case:
        case = forward.sample(random)
        types = (Type(ir.DataType.from_numpy(x.dtype), x.shape) for x in case.inputs)
        output = forward.rule(*types, **case.attributes)
        assert isinstance(output, Type)
        return replace(case, inputs=[normal(random, *map(int, output.shape)), *case.inputs])

    def cost(d: Type, *inputs: Type, **attributes: Any) -> Cost:
        """Count the forward work twice: once for the activations, and once for the weights."""
        return total(2 * [forward.cost(*inputs, **attributes)])

    # A weight's gradient sums over the tokens.
    return Op(
        forward.gradient,
        rule,
        sample,
        reach=EVERY_TOKEN,
        cost=cost,
        version=forward.version,
        matrices=forward.matrices,
    )


@cache
def _output_count(forward: Op) -> int:
    return len(backward(forward).function().outputs)
