"""Our own format: spec.json and model.safetensors, in the Spec's names."""

import dataclasses
import difflib

from lowering.model.spec import Spec
from lowering.readers.checkpoint_format import CheckpointFormat
from lowering.readers.source import Config
from lowering.text.files import Document

_FIELDS = frozenset(field.name for field in dataclasses.fields(Spec))


def _read_config(origin: str, document: Document) -> Config:
    faults = tuple(_unknown(key) for key in document if key not in _FIELDS)
    return Config(origin, {key: document[key] for key in document.keys() & _FIELDS}, faults=faults)


def _unknown(key: str) -> str:
    hints = (f"; did you mean {field}?" for field in difflib.get_close_matches(key, _FIELDS, 1))
    return f"{key} is not a field of the Spec{''.join(hints)}"


NATIVE = CheckpointFormat(
    config_file="spec.json",
    weights_file="model.safetensors",
    typical_keys=_FIELDS,
    read_config=_read_config,
)
