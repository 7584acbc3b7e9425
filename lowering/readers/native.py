"""Our own format: spec.json and model.safetensors, in the Spec's names."""

import dataclasses
import difflib

from pydantic import TypeAdapter

from lowering.errors import Fault
from lowering.model.spec import BaseSpec, Spec
from lowering.readers.checkpoint_format import CheckpointFormat
from lowering.readers.family import spec_class
from lowering.readers.source import Config
from lowering.text.files import Document


def spec_document(spec: BaseSpec) -> Document:
    """Give a spec as spec.json and an export's manifest store it."""
    document: Document = TypeAdapter(type(spec)).dump_python(spec, mode="json")
    return document


def _fields(kind: type[BaseSpec]) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(kind))


def _read_config(origin: str, document: Document) -> Config:
    fields = _fields(spec_class(document))
    faults = tuple(_unknown(key, fields) for key in document if key not in fields)
    return Config(origin, {key: document[key] for key in document.keys() & fields}, faults=faults)


def _unknown(key: str, fields: frozenset[str]) -> Fault:
    hints = (f"; did you mean {field}?" for field in difflib.get_close_matches(key, fields, 1))
    return Fault(f"{key} is not a field of the Spec{''.join(hints)}")


NATIVE = CheckpointFormat(
    config_file="spec.json",
    weights_file="model.safetensors",
    typical_keys=_fields(Spec),
    read_config=_read_config,
)
