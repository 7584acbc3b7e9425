"""Run the validation passes: a Config becomes a Spec, and Tensors become its weights."""

import dataclasses
from collections.abc import Iterator
from functools import cache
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
    try:
        rotary_frequencies(spec.width_per_head, spec.rope_theta, spec.rope_scaling)
    except LoweringError as error:
        refuse(config.origin, [Fault(str(error), fields=("rope_scaling",))])
    return spec


def validated_weights(spec: BaseSpec, tensors: Tensors) -> dict[str, Weight]:
    """The weights by the Spec's names. Their values are checked as they are read."""
    shapes = spec.decoder().weight_shapes()
    stored_names = {name: tensors.stored_name(name) for name in shapes}
    expected = {stored_names[name]: shape for name, shape in shapes.items()}
    refuse(tensors.origin, validate_tensors(expected, tensors.stored))
    return {
        name: _finite(tensors.stored[stored], f"{tensors.origin}: tensor {stored}")
        for name, stored in stored_names.items()
    }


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
