"""What the validation passes see of a spec: its values, and what the user's file calls them."""

from collections.abc import Mapping
from dataclasses import dataclass
from string import Formatter
from typing import Any

from lowering.errors import Fault


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, Any]
    """By the Spec's field names. A field that was already found at fault is left out."""
    names: Mapping[str, str]
    """The user's name for each field, where it is not the Spec's own."""

    def name(self, field: str) -> str:
        return self.names.get(field, field)

    def fault(self, template: str) -> Fault:
        """Make a fault about the fields that the template has in braces.

        `{field}` becomes the user's name for it with its value, and `{field:name}` the name alone.
        """
        problem, fields = "", []
        for text, field, form, _ in Formatter().parse(template):
            problem += text
            if field:
                problem += self.name(field) + ("" if form else f" ({self.values[field]})")
                fields.append(field)
        return Fault(problem, fields=tuple(fields))

    def size(self, field: str) -> int | None:
        """The field's value if it is a usable size, so that one fault is not reported twice."""
        value: int | None = self.values.get(field)
        return value if value is not None and value > 0 else None
