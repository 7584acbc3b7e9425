"""Each stored weight against the source's, by a bound that follows from how it is stored.

No bound is taken from the export's own scales, so a damaged scale cannot excuse itself.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from lowering.tools.verify.bounds import CORRECTION_STEPS, Bounded, mean_error_test
from lowering.tools.verify.operations import read_rows
from lowering.tools.verify.report import Check, Fault, Place
from lowering.tools.verify.rotated_errors import rotated_tests
from lowering.tools.verify.rounding import GROUP, Floats, in_groups
from lowering.tools.verify.stored import Outliers, Stored
from lowering.weights.lazy import BFLOAT16, FLOAT16, Weight
from lowering.weights.roles import Parameter, Role

_ROUNDED_TO = {"fp16": FLOAT16, "bf16": BFLOAT16}
_HALF_GAPS = {FLOAT16: (2**-11, 2**-25), BFLOAT16: (2**-8, 2**-134)}  # relative, and subnormal

# A scale that is refitted to one important channel may grow by half, so rounding stays within a
# whole step. It may shrink by two steps or a sixteenth. A peak loses up to two steps more, to the
# shorter side of signed codes or the placing of an offset, and to the rounding of the scale.
_SHRUNK_STEPS, _SHRUNK_SHARE, _FURTHER_STEPS = 2, 1 / 16, 2
# Offsets count in 127ths of the span's largest, which a grown scale takes half as far again as
# the span's peak. Half of one can be most of a quiet group.
_OFFSET_ROUNDING = 1.6 / 254


def shape_faults(
    parameters: Mapping[str, Parameter], stored: Mapping[str, Stored]
) -> Iterator[Fault]:
    for name, weight in parameters.items():
        if name not in stored:
            yield Fault(message=f"{name}: the export lacks this weight", place=_place(weight))
        elif (shape := stored[name].weight.shape) != weight.shape:
            shapes = f"{list(shape)} in the export, and {list(weight.shape)} in the source"
            yield Fault(message=f"{name}: the shape is {shapes}", place=_place(weight))


def check_weight(
    parameter: Parameter, source: Weight, stored: Stored, precision: str, calibrated: bool = False
) -> Check:
    """The test and the element that come nearest to failing."""
    name, place, checks = parameter.name, _place(parameter), []
    for run, true in read_rows(source):
        tests = _tests(parameter.role, true, stored, run, precision, calibrated)
        if stored.outliers:
            tests.append(_outlier_test(true, stored.outliers, run))
        for error, allowed, detail in (test.worst(run.start) for test in tests):
            checks.append(
                Check(subject=name, place=place, error=error, allowed=allowed, detail=detail)
            )
    return max(checks, key=lambda check: check.share)


def _tests(
    role: Role, true: Floats, stored: Stored, run: slice, precision: str, calibrated: bool
) -> list[Bounded]:
    bits, span = stored.code_bits, stored.span
    if bits and (rotated := stored.rotated) and precision in ("int8", "int4"):
        levels = rotated.levels.rows(run.start, run.stop)
        balanced = np.where(np.isfinite(rotated.balance), true / rotated.balance, np.nan)
        return list(rotated_tests(balanced, levels, bits, span, calibrated))
    held = stored.weight.widened().rows(run.start, run.stop).reshape(true.shape)
    if bits:
        return _code_tests(true, held, bits, span, precision, calibrated)
    return [Bounded("the error", np.abs(held - true), _float_bounds(role, true, stored, precision))]


def _outlier_test(true: Floats, outliers: Outliers, run: slice) -> Bounded:
    """Separate columns are the source's own."""
    errors = np.abs(outliers.columns.rows(run.start, run.stop) - true[:, outliers.channels])
    worst = errors.max(axis=1, keepdims=True)
    return Bounded("the error of the outliers' columns", worst, np.zeros_like(worst))


def _float_bounds(role: Role, true: Floats, stored: Stored, precision: str) -> Floats:
    """Half the gap between neighbouring floats, where the precision asks for any rounding."""
    dtype = stored.weight.dtype
    if role.is_matrix:
        dtype = _ROUNDED_TO.get(precision, dtype)  # a target may widen it again
    if precision in ("keep", "fp32") or dtype not in _HALF_GAPS:
        return np.zeros_like(true)
    share, least = _HALF_GAPS[dtype]
    bounds: Floats = np.maximum(np.abs(true) * share, least)
    return bounds


def _code_tests(
    true: Floats, held: Floats, bits: int, span: int, precision: str, calibrated: bool
) -> list[Bounded]:
    """A step is what plain rounding would use: a group's peak over half the codes."""
    true, held = (np.ascontiguousarray(in_groups(x).transpose(2, 0, 1)) for x in (true, held))
    errors, peaks = np.abs(held - true), np.abs(true).max(axis=0)
    sharing = max(span // GROUP, 1)
    span_peaks = peaks.reshape(len(peaks), -1, sharing).max(axis=2).repeat(sharing, axis=1)
    if precision == "keep":
        # The codes are the source's own, but a target may fold their offsets in float32.
        return [Bounded("the error", errors.max(axis=0), span_peaks * 2**-20, GROUP)]

    # A group's scale and offset are signed bytes times those of its span, which are float16.
    steps = (peaks + span_peaks / 16 * (sharing > 1)) / 2 ** (bits - 1) + 2**-24
    reachable = true.clip(held.min(axis=0), held.max(axis=0))
    own_steps = peaks / 2 ** (bits - 1) + 2**-24
    clipping = np.maximum(_SHRUNK_STEPS * own_steps, _SHRUNK_SHARE * peaks)
    clipping += _FURTHER_STEPS * own_steps + _OFFSET_ROUNDING * span_peaks * (sharing > 1)
    correction = CORRECTION_STEPS * calibrated * own_steps
    return [
        Bounded(
            "the rounding error", np.abs(held - reachable).max(axis=0), steps + correction, GROUP
        ),
        Bounded("the clipping", errors.max(axis=0), clipping + correction, GROUP),
        mean_error_test(errors.mean(axis=0) / steps),
    ]


def _place(parameter: Parameter) -> Place | None:
    """Say where the weight is first read. A loop's gate is not read in the first loop."""
    if parameter.block is None:
        return None
    return Place(int(parameter.role is Role.COEFFICIENTS), parameter.block)
