"""A Config in the making, from a file that has its own names for things."""

import reprlib
from collections.abc import Callable, Mapping, MutableSet
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from lowering.errors import Fault, type_faults
from lowering.passes.checks.validate_sizes import LIMITS
from lowering.readers.source import Config
from lowering.text.files import Document

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass
class Draft:
    """Collects a spec's values, and any faults, as a config file is read.

    Values go in unchecked, for validation to judge. A "key" is a name in the file, and a "field" a
    name in the spec.
    """

    document: Document
    defaults: Mapping[str, Any]
    """By key."""
    values: dict[str, Any] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    asked: MutableSet[str] = field(default_factory=set)
    """The keys that have been read."""

    def get(self, key: str) -> Any:
        self.asked.add(key)
        return self.document.get(key, self.defaults.get(key))

    def show(self, key: str) -> str:
        return f"{key} ({reprlib.repr(self.get(key))})"

    def refuse(self, *faults: Fault | str) -> None:
        """Record faults, which are reported together with those that validation finds."""
        self.faults += (Fault(one) if isinstance(one, str) else one for one in faults)

    def set(self, field: str, value: Any, name: str) -> None:
        self.values[field], self.names[field] = value, name

    def take(self, field: str, key: str) -> None:
        self.names[field] = key
        self.asked.add(key)
        if key in self.document:
            self.values[field] = self.document[key]
        elif key in self.defaults:
            self.set(field, self.defaults[key], f"default {key}")

    def default_to_ungrouped_heads(self) -> None:
        if self.values.get("key_value_head_count") is None and "query_head_count" in self.values:
            heads, name = self.values["query_head_count"], self.names["query_head_count"]
            self.set("key_value_head_count", heads, name)

    def parse(self, key: str, kind: Any) -> Any:
        """Read a key that is no field of the spec. A wrong type records a fault, and gives None."""
        try:
            return _adapter(kind).validate_python(self.get(key), strict=True)
        except ValidationError as error:
            self.refuse(next(type_faults(error, lambda path: ".".join([key, *path]))))
            return None

    def size(self, field: str) -> int | None:
        """Return a size as validation will read it, or None if validation will refuse it."""
        try:
            size: int = _adapter(int).validate_python(self.values.get(field))
        except ValidationError:
            return None
        return size if 0 < size <= LIMITS[field] else None

    def finish(self, origin: str, weight_type: np.dtype[Any]) -> Config:
        return Config(origin, self.values, self.names, tuple(self.faults), weight_type)
