"""Every tensor is accounted for, in both directions, and has the shape that the spec implies."""

from collections.abc import Iterator, Mapping

from lowering.weights.lazy import Weight


def validate_tensors(
    expected: Mapping[str, tuple[int, ...]], stored: Mapping[str, Weight]
) -> Iterator[str]:
    """Yield a fault for each tensor that is missing, misshapen or unexpected.

    Both mappings go by the names in the user's file.
    """
    for name, shape in expected.items():
        if name not in stored:
            yield f"tensor {name} is missing"
        elif stored[name].shape != shape:
            yield f"tensor {name} has shape {list(stored[name].shape)}, expected {list(shape)}"
    for name in stored:
        if name not in expected:
            yield f"tensor {name} is not part of the model that the config describes"
