"""Where a file format keeps each of a model's weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class TensorMap:
    modules: Mapping[str, str]
    """Our name for each module, and the file's. N stands for a block's number."""

    def __or__(self, modules: Mapping[str, str]) -> "TensorMap":
        return TensorMap({**self.modules, **modules})

    def stored_name(self, name: str) -> str:
        """Translate our name for a weight to the file's."""
        module, _, parameter = name.rpartition(".")
        if block := re.search(r"\d+", module):
            stored = self.modules[module.replace(block[0], "N", 1)].replace("N", block[0])
        else:
            stored = self.modules[module]
        return f"{stored}.{'weight' if parameter == 'scale' else parameter}"
