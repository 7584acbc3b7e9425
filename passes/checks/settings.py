"""What the validation passes see of a spec: its values, and what the user's file calls them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, Any]
    """By the Spec's field names. A field that was already found at fault is left out."""
    names: Mapping[str, str]
    """The user's name for each field, where it is not the Spec's own."""

    def name(self, field: str) -> str:
        return self.names.get(field, field)

    def show(self, field: str) -> str:
        return f"{self.name(field)} ({self.values[field]})"

    def size(self, field: str) -> int | None:
        """The field's value if it is a usable size, so that one fault is not reported twice."""
        value: int | None = self.values.get(field)
        return value if value is not None and value > 0 else None
