"""A block's products, each fused with the work beside it, for each way to store a matrix.

The matrices of one node have one layout, so its input is rounded once. `row_count` is the first
matrix's, and rotated matrices share their balance.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from onnx import TensorProto

from lowering.ops.cpu.panels import PANEL_LINEAR, PANEL_WIDTH, panel_count
from lowering.ops.cpu.quantized_panels import QUANTIZED_LINEAR
from lowering.ops.cpu.rotated_panels import ROTATED_LINEAR
from lowering.ops.model.rowwise import RMS_NORM, SWIGLU
from lowering.ops.record import Case, Op, Tensor, Type, op, own, require
from lowering.ops.samples import normal, size
from lowering.ops.traits import Cost, total


def GatedUnit(gate: Tensor, up: Tensor, gelu: int) -> Tensor:
    if op.Cast(gelu, to=TensorProto.BOOL):  # noqa: SIM108 - ONNX Script has no such expression
        opened = own.GeGLU(gate, up)
    else:
        opened = own.SwiGLU(gate, up)
    return opened


# fmt: off
def PanelResidual(x: Tensor, panels: Tensor, residual: Tensor, row_count: int) -> Tensor:
    return residual + own.PanelLinear(x, panels, row_count=row_count)


def QuantizedResidual(
    x: Tensor, panels: Tensor, residual: Tensor, row_count: int, bits: int, span: int, offsets: int
) -> Tensor:
    y = own.QuantizedLinear(x, panels, row_count=row_count, bits=bits, span=span, offsets=offsets)
    return residual + y


def RotatedResidual(
    x: Tensor, panels: Tensor, residual: Tensor, balance: Tensor,
    row_count: int, bits: int, span: int,
) -> Tensor:
    y = own.RotatedLinear(x, panels, balance, row_count=row_count, bits=bits, span=span)
    return residual + y


def PanelGateUp(
    x: Tensor, scale: Tensor, gate: Tensor, up: Tensor,
    epsilon: float, row_count: int, gelu: int = 0,
) -> Tensor:
    n = own.RMSNorm(x, scale, epsilon=epsilon)
    return own.GatedUnit(
        own.PanelLinear(n, gate, row_count=row_count),
        own.PanelLinear(n, up, row_count=row_count),
        gelu=gelu,
    )


def QuantizedGateUp(
    x: Tensor, scale: Tensor, gate: Tensor, up: Tensor,
    epsilon: float, row_count: int, bits: int, span: int, offsets: int, gelu: int = 0,
) -> Tensor:
    n = own.RMSNorm(x, scale, epsilon=epsilon)
    return own.GatedUnit(
        own.QuantizedLinear(n, gate, row_count=row_count, bits=bits, span=span, offsets=offsets),
        own.QuantizedLinear(n, up, row_count=row_count, bits=bits, span=span, offsets=offsets),
        gelu=gelu,
    )


def RotatedGateUp(
    x: Tensor, scale: Tensor, gate: Tensor, up: Tensor, balance: Tensor,
    epsilon: float, row_count: int, bits: int, span: int, gelu: int = 0,
) -> Tensor:
    n = own.RMSNorm(x, scale, epsilon=epsilon)
    return own.GatedUnit(
        own.RotatedLinear(n, gate, balance, row_count=row_count, bits=bits, span=span),
        own.RotatedLinear(n, up, balance, row_count=row_count, bits=bits, span=span),
        gelu=gelu,
    )


def PanelQueryKeyValue(
    x: Tensor, scale: Tensor, query: Tensor, key: Tensor, value: Tensor,
    epsilon: float, row_count: int, key_rows: int,
) -> tuple[Tensor, Tensor, Tensor]:
    n = own.RMSNorm(x, scale, epsilon=epsilon)
    return (
        own.PanelLinear(n, query, row_count=row_count),
        own.PanelLinear(n, key, row_count=key_rows),
        own.PanelLinear(n, value, row_count=key_rows),
    )


def QuantizedQueryKeyValue(
    x: Tensor, scale: Tensor, query: Tensor, key: Tensor, value: Tensor,
    epsilon: float, row_count: int, key_rows: int, bits: int, span: int, offsets: int,
) -> tuple[Tensor, Tensor, Tensor]:
    n = own.RMSNorm(x, scale, epsilon=epsilon)
    return (
        own.QuantizedLinear(n, query, row_count=row_count, bits=bits, span=span, offsets=offsets),
        own.QuantizedLinear(n, key, row_count=key_rows, bits=bits, span=span, offsets=offsets),
        own.QuantizedLinear(n, value, row_count=key_rows, bits=bits, span=span, offsets=offsets),
    )


def RotatedQueryKeyValue(
    x: Tensor, scale: Tensor, query: Tensor, key: Tensor, value: Tensor, balance: Tensor,
    epsilon: float, row_count: int, key_rows: int, bits: int, span: int,
) -> tuple[Tensor, Tensor, Tensor]:
    n = own.RMSNorm(x, scale, epsilon=epsilon)
    return (
        own.RotatedLinear(n, query, balance, row_count=row_count, bits=bits, span=span),
        own.RotatedLinear(n, key, balance, row_count=key_rows, bits=bits, span=span),
        own.RotatedLinear(n, value, balance, row_count=key_rows, bits=bits, span=span),
    )
# fmt: on


def _with_residual(linear: Op, body: Callable[..., Any]) -> Op:
    def rule(x: Type, panels: Type, residual: Type, *rest: Type, **layout: int) -> Type:
        require(linear.rule(x, panels, *rest, **layout) == residual, "a residual of that shape")
        return residual

    def cost(x: Type, panels: Type, residual: Type, *rest: Type, **layout: int) -> Cost:
        return total([linear.cost(x, panels, **layout), Cost(residual.width)])

    def sample(random: Generator) -> Case:
        case = linear.sample(random)
        x, panels, *rest = case.inputs
        residual = normal(random, *x.shape[:2], int(case.attributes["row_count"]))
        return Case([x, panels, residual, *rest], case.attributes)

    return replace(linear, body=body, rule=rule, cost=cost, sample=sample)


def _gate_up(linear: Op, body: Callable[..., Any]) -> Op:
    def rule(x: Type, scale: Type, gate: Type, up: Type, *rest: Type, **given: Any) -> Any:
        require(scale.shape == (x.width,) and gate == up, "a scale as wide as x, and like matrices")
        layout = {name: given[name] for name in given.keys() - {"epsilon", "gelu"}}
        return linear.rule(x, gate, *rest, **layout)

    def cost(x: Type, scale: Type, gate: Type, *_: Type, row_count: int, **__: Any) -> Cost:
        each = linear.cost(x, gate, row_count=row_count)
        return total([RMS_NORM.cost(x), each, each, SWIGLU.cost(x.with_width(row_count))])

    def sample(random: Generator) -> Case:
        case = _normed_sample(linear, random)
        x, scale, panels, *rest = case.inputs
        gelu = {"gelu": 1} if random.random() < 0.3 else {}
        return Case([x, scale, panels, _another(panels), *rest], {**case.attributes, **gelu})

    return replace(linear, body=body, rule=rule, cost=cost, sample=sample, matrices=("gate", "up"))


def _query_key_value(linear: Op, body: Callable[..., Any]) -> Op:
    def rule(
        x: Type, scale: Type, query: Type, key: Type, value: Type, *rest: Type, **given: Any
    ) -> list[Any]:
        require(scale.shape == (x.width,) and key == value, "a scale as wide as x, like matrices")
        require(query.dtype == key.dtype, "matrices of one type")
        del given["epsilon"]
        key_rows = given.pop("key_rows")
        keys = linear.rule(x, key, *rest, **given | {"row_count": key_rows})
        return [linear.rule(x, query, *rest, **given), keys, keys]

    def cost(x: Type, scale: Type, query: Type, *_: Type, **given: Any) -> Cost:
        rows = given["row_count"] + 2 * given["key_rows"]
        return total([RMS_NORM.cost(x), linear.cost(x, query, row_count=rows)])

    def sample(random: Generator) -> Case:
        case = _normed_sample(linear, random)
        x, scale, query, *rest = case.inputs
        key_rows = size(random, len(query) * PANEL_WIDTH)
        key = _another(query)[: panel_count(key_rows)]
        attributes = {**case.attributes, "key_rows": key_rows}
        return Case([x, scale, query, key, _another(key), *rest], attributes)

    matrices = "query", "key", "value"
    return replace(linear, body=body, rule=rule, cost=cost, sample=sample, matrices=matrices)


def _normed_sample(linear: Op, random: Generator) -> Case:
    """Draw a product's call, with a norm that only rescales each token of the input drawn."""
    case = linear.sample(random)
    x, *rest = case.inputs
    shift = random.choice(np.array([-2, 1, 0.5], np.float32), x.shape[2])
    scale = shift * np.sqrt(np.mean(x**2))
    epsilon = float(np.mean(x**2) * random.uniform(0.01, 1))
    return Case([x / shift, scale, *rest], {"epsilon": epsilon, **case.attributes})


_another = partial(np.flip, axis=1)
"""Gives another matrix of the same layout, by reversing the order of the panels' spans."""

GATED_UNIT = replace(
    SWIGLU,
    body=GatedUnit,
    rule=lambda gate, up, gelu: SWIGLU.rule(gate, up),
    sample=lambda random: Case(SWIGLU.sample(random).inputs, {"gelu": int(random.integers(2))}),
    kernels=frozenset(),
    gradient=None,
)
PANEL_RESIDUAL = _with_residual(PANEL_LINEAR, PanelResidual)
QUANTIZED_RESIDUAL = _with_residual(QUANTIZED_LINEAR, QuantizedResidual)
ROTATED_RESIDUAL = _with_residual(ROTATED_LINEAR, RotatedResidual)
PANEL_GATE_UP = _gate_up(PANEL_LINEAR, PanelGateUp)
QUANTIZED_GATE_UP = _gate_up(QUANTIZED_LINEAR, QuantizedGateUp)
ROTATED_GATE_UP = _gate_up(ROTATED_LINEAR, RotatedGateUp)
PANEL_QUERY_KEY_VALUE = _query_key_value(PANEL_LINEAR, PanelQueryKeyValue)
QUANTIZED_QUERY_KEY_VALUE = _query_key_value(QUANTIZED_LINEAR, QuantizedQueryKeyValue)
ROTATED_QUERY_KEY_VALUE = _query_key_value(ROTATED_LINEAR, RotatedQueryKeyValue)

WITH_RESIDUAL = {
    PANEL_LINEAR: PANEL_RESIDUAL,
    QUANTIZED_LINEAR: QUANTIZED_RESIDUAL,
    ROTATED_LINEAR: ROTATED_RESIDUAL,
}
GATE_UP = {
    PANEL_LINEAR: PANEL_GATE_UP,
    QUANTIZED_LINEAR: QUANTIZED_GATE_UP,
    ROTATED_LINEAR: ROTATED_GATE_UP,
}
QUERY_KEY_VALUE = {
    PANEL_LINEAR: PANEL_QUERY_KEY_VALUE,
    QUANTIZED_LINEAR: QUANTIZED_QUERY_KEY_VALUE,
    ROTATED_LINEAR: ROTATED_QUERY_KEY_VALUE,
}
