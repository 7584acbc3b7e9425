"""One way of laying a model out as a JSON file and safetensors."""

import re
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass

from lowering.model.spec import Spec
from lowering.readers.source import Config
from lowering.text.files import Document
from lowering.weights.lazy import Weight


@dataclass(frozen=True, kw_only=True)
class CheckpointFormat:
    config_file: str
    weights_file: str
    """The single file. Shards are listed in an index that is named after it."""
    typical_keys: Set[str]
    """They tell whose config a lone file is."""
    read_config: Callable[[str, Document], Config]
    """(origin, the file's contents) -> its Config."""
    stored_name: Callable[[str], str] = lambda name: name
    """The Spec's name for a weight -> the format's."""
    spellings: Callable[[str], list[str]] = lambda stored_name: [stored_name]
    """The names that a tensor may be stored under, its usual one first."""
    is_harmless: Callable[[Spec, str], bool] = lambda spec, stored_name: False
    """Whether a stored tensor has no bearing on the result."""
    arrange: Callable[[Spec, str, Weight], Weight] = lambda spec, stored_name, weight: weight
    """Puts a stored tensor's rows in the Spec's order."""


def renamer(modules: Mapping[str, str]) -> Callable[[str], str]:
    """Make a `stored_name` from a table of modules, in which N stands for a block's number."""

    def stored_name(name: str) -> str:
        module, _, parameter = name.rpartition(".")
        if block := re.search(r"\d+", module):
            stored = modules[module.replace(block[0], "N")].replace("N", block[0])
        else:
            stored = modules[module]
        return f"{stored}.{'weight' if parameter == 'scale' else parameter}"

    return stored_name
