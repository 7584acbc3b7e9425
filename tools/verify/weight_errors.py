"""Each stored weight against the source's, by a bound that follows from how it is stored.

No bound is taken from the export's own scales, so a damaged scale cannot excuse itself.
"""

from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

from lowering.passes.weights import BFLOAT16, FLOAT16, Weight
from lowering.tools.verify.reference import read_rows
from lowering.tools.verify.report import Check, Fault, Place
from lowering.tools.verify.rounding import GROUP, Floats, in_groups
from lowering.tools.verify.stored import Stored

_ROUNDED_TO = {"fp16": FLOAT16, "bf16": BFLOAT16}
_MOST_STEPS = 1.0
"""Rounding leaves 0.29 of a step on average and 0.5 at most. A searched scale also clips."""


def shape_faults(source: Mapping[str, Weight], stored: Mapping[str, Stored]) -> Iterator[Fault]:
    for name, weight in source.items():
        if name not in stored:
            yield Fault(message=f"{name}: the export lacks this weight", place=_place(name))
        elif (shape := stored[name].weight.shape) != weight.shape:
            shapes = f"{list(shape)} in the export, and {list(weight.shape)} in the source"
            yield Fault(message=f"{name}: the shape is {shapes}", place=_place(name))


def check_weight(name: str, source: Weight, stored: Stored, precision: str) -> Check:
    """The worst group of 32 neighbours in a row, or the worst single float."""
    return max(_checks(name, source, stored, precision), key=lambda check: check.share)


def _checks(name: str, source: Weight, stored: Stored, precision: str) -> Iterator[Check]:
    for (run, true), (_, held) in zip(read_rows(source), read_rows(stored.weight), strict=True):
        if stored.code_bits:
            errors = np.sqrt(np.square(in_groups(held - true)).mean(axis=2))
            allowed = _code_bounds(true, stored.code_bits, stored.span, precision)
        else:
            errors, allowed = np.abs(held - true), _float_bounds(name, true, stored, precision)
        shares = errors / np.maximum(allowed, np.finfo(np.float32).tiny)
        row, column = np.unravel_index(shares.argmax(), shares.shape)
        detail = f"the error at row {run.start + row}"
        if stored.code_bits:
            detail = f"{detail}, columns {column * GROUP} to {(column + 1) * GROUP - 1}"
        elif len(source.shape) > 1:
            detail = f"{detail}, column {column}"
        error, limit = errors[row, column].item(), allowed[row, column].item()
        yield Check(subject=name, place=_place(name), error=error, allowed=limit, detail=detail)


def _float_bounds(name: str, true: Floats, stored: Stored, precision: str) -> Floats:
    """Half the gap between neighbouring floats, where the precision asks for any rounding."""
    dtype = stored.weight.dtype
    if name.endswith(".weight") and ".loop_gate." not in name:
        dtype = _ROUNDED_TO.get(precision, dtype)  # a target may widen it again
    if precision in ("keep", "fp32") or dtype.itemsize > 2:
        return np.zeros_like(true)
    limits = ml_dtypes.finfo(dtype)
    return np.maximum(np.abs(true), float(limits.smallest_normal)) * (float(limits.eps) / 2)


def _code_bounds(true: Floats, bits: int, span: int, precision: str) -> Floats:
    """For the root mean square of each group's errors."""
    peaks: Floats = np.abs(in_groups(true)).max(axis=2)
    sharing = max(span // GROUP, 1)
    span_peaks = peaks.reshape(len(peaks), -1, sharing).max(axis=2).repeat(sharing, axis=1)
    if precision == "keep":
        return span_peaks * 2**-20  # a target may fold offsets differently, in float32
    # A group's scale is a whole multiple of its span's, which is a float16.
    finest = span_peaks / 2 ** (bits - 1) / 127 + float(np.finfo(np.float16).smallest_subnormal)
    return _MOST_STEPS * (peaks / 2 ** (bits - 1) + finest)


def _place(name: str) -> Place | None:
    """Where the weight is first read."""
    match name.split("."):
        case ["blocks", block, part, *_]:
            return Place(int(part == "loop_gate"), int(block))
    return None
