"""Where a file format keeps each of a model's weights."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from lowering.errors import LoweringError
from lowering.weights.roles import Parameter


@dataclass(frozen=True)
class TensorMap:
    modules: Mapping[str, str]
    """Our name for each module or lone weight, and the file's. N stands for a block's number.

    Weights that have one name in the file are stored one after the other, as they are declared.
    """

    def __or__(self, modules: Mapping[str, str]) -> "TensorMap":
        return TensorMap({**self.modules, **modules})

    def stored_name(self, name: str) -> str:
        """Translate our name for a weight to the file's."""
        number = block[0] if (block := re.search(r"\d+", name)) else "N"
        general = name.replace(number, "N", 1)
        module, _, parameter = general.rpartition(".")
        if general in self.modules:
            return self.modules[general].replace("N", number)
        if module not in self.modules:
            raise LoweringError(f"this file format has no name for the weight {name}")
        stored = self.modules[module].replace("N", number)
        return f"{stored}.{'weight' if parameter == 'scale' else parameter}"


def stored_parameters(
    parameters: Iterable[Parameter], stored_name: Callable[[str], str]
) -> dict[str, Parameter]:
    """Give the tensors that a file must have, by its names. Each has its first weight's name."""
    stored: dict[str, Parameter] = {}
    for parameter in parameters:
        if earlier := stored.get(name := stored_name(parameter.name)):
            rows = earlier.shape[0] + parameter.shape[0]
            parameter = earlier._replace(shape=(rows, *parameter.shape[1:]))
        stored[name] = parameter
    return stored
