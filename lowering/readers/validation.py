"""Run the validation passes: a Config becomes a Spec, and Tensors become its weights."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, Literal

from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from lowering.choices import WindowPolicy
from lowering.errors import Fault, LoweringError, refuse, type_faults
from lowering.model.spec import BaseSpec
from lowering.passes.checks.settings import Settings
from lowering.passes.checks.validate_heads import validate_heads
from lowering.passes.checks.validate_sizes import validate_sizes
from lowering.passes.checks.validate_tensors import validate_tensors
from lowering.passes.checks.validate_windows import validate_windows
from lowering.readers.family import all_families, spec_class
from lowering.readers.source import Config, Tensors
from lowering.readers.tensor_map import stored_parameters
from lowering.rope import rotary_frequencies
from lowering.weights.layouts import Quantized
from lowering.weights.lazy import Quantization, Weight, all_finite


def validated_spec(config: Config, window_policy: WindowPolicy = "exact") -> BaseSpec:
    """Make the config's spec, of its family's class, or refuse it with all its faults."""
    kind, values = spec_class(config.values), dict[str, Any]()
    settings = Settings(values, config.names)
    faults = list(config.faults)
    for field in dataclasses.fields(kind):
        name, value = settings.name(field.name), config.values.get(field.name, field.default)
        if value is dataclasses.MISSING:
            faults.append(Fault(f"{name} is missing", fields=(field.name,)))
            continue
        # Numbers may be spelled 4096.0, but true is no size and "false" is no flag.
        strict = field.type is bool or isinstance(value, bool)
        try:
            values[field.name] = _adapter(field).validate_python(value, strict=strict or None)
        except ValidationError as error:
            faults += _type_faults(error, field.name, name)
    faults += validate_sizes(settings)
    faults += validate_heads(settings)
    faults += validate_windows(settings, window_policy)
    refuse(config.origin, dict.fromkeys(faults))
    spec = kind(**values)
    refuse(config.origin, map(settings.fault, spec.faults()))
    refuse(config.origin, dict.fromkeys(_rope_faults(spec)))
    return spec


def validated_weights(spec: BaseSpec, tensors: Tensors) -> dict[str, Weight]:
    """The weights by the Spec's names. Their values are checked as they are read."""
    parameters = spec.decoder().parameters.values()
    expected = stored_parameters(parameters, tensors.stored_name)
    shapes = {stored: one.shape for stored, one in expected.items()}
    refuse(tensors.origin, validate_tensors(shapes, tensors.stored))
    weights, taken = {}, Counter[str]()
    for name, shape, _, _ in parameters:
        stored = tensors.stored_name(name)
        weight = tensors.convert(name, tensors.stored[stored].section(taken[stored], shape[0]))
        weights[name] = _finite(weight, f"{tensors.origin}: tensor {stored}")
        taken[stored] += shape[0]
    return weights


def _rope_faults(spec: BaseSpec) -> Iterator[Fault]:
    ropes = set(filter(None, map(spec.rope, range(spec.block_count))))
    for rope, long in product(ropes, (False, True)):
        field = "rope_scaling" if rope.scaling == spec.rope_scaling else "window_rope_scaling"
        try:
            rotary_frequencies(rope.turned, rope.theta, rope.scaling, long)
        except LoweringError as error:
            yield Fault(str(error), fields=(field,))
        if rope.switch and len(ropes) > 1:
            yield Fault("LongRoPE is not supported beside a second rope", fields=(field,))


@cache
def _adapter(field: dataclasses.Field[Any]) -> TypeAdapter[Any]:
    annotation: Any = field.type
    if field.name == "architecture":
        annotation = Literal[*all_families()]
    return TypeAdapter(annotation)


def _type_faults(error: ValidationError, field: str, name: str) -> Iterator[Fault]:
    for fault in type_faults(error, lambda path: ".".join([name, *path])):
        yield fault._replace(fields=(field,))


def _finite(weight: Weight, label: str) -> Weight:
    def checked(values: NDArray[Any]) -> NDArray[Any]:
        if not all_finite(values):
            raise LoweringError(f"{label} holds NaN or infinity")
        return values

    if (stored := weight.quantization) is None:
        return weight.mapped(checked, weight.dtype)

    def checked_codes(start: int, stop: int) -> Quantized:
        rows = stored.rows(start, stop)
        checked(rows.scales)
        return rows

    return Weight.quantized(weight.shape, Quantization(stored.layout, checked_codes))
