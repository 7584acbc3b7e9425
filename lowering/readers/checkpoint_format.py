"""One way of laying a model out as a JSON file and safetensors."""

from collections.abc import Callable, Set
from dataclasses import dataclass

from lowering.model.spec import BaseSpec
from lowering.readers.family import Convert, as_stored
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
    stored_name: Callable[[BaseSpec, str], str] = lambda spec, name: name
    """The Spec's name for a weight -> the format's."""
    bare_name: Callable[[BaseSpec, str], str] = lambda spec, stored_name: stored_name
    """What all the names that one tensor may be stored under have in common."""
    is_harmless: Callable[[Config, BaseSpec, str], bool] = lambda config, spec, stored_name: False
    """Whether a stored tensor has no bearing on the result."""
    arrange: Callable[[BaseSpec, str, Weight], Weight] = lambda spec, stored_name, weight: weight
    """Puts a stored tensor's rows in the Spec's order."""
    convert: Convert = as_stored
