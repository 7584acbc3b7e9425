"""Rope scaling, from a file that has its own names for the fields."""

import reprlib
from collections.abc import Mapping

from pydantic import TypeAdapter, ValidationError

from lowering.readers.draft import Draft
from lowering.rope import RopeScaling, YarnScaling
from lowering.text.files import Document

_SCALING: TypeAdapter[RopeScaling] = TypeAdapter(RopeScaling)


def validated_scaling(
    draft: Draft, name: str, kind: str, keys: Mapping[str, str], given: Document
) -> RopeScaling | None:
    """Checked here and not left to validation, which does not know the file's inner names."""
    fields = {field: given[key] for field, key in keys.items() if key in given}
    try:
        return _SCALING.validate_python({"kind": kind, **fields})
    except ValidationError as error:
        for detail in error.errors():
            # A location starts with the kind, and is empty if the fault is between fields.
            place = ".".join([name, *(keys[str(field)] for field in detail["loc"][1:])])
            if detail["type"] == "missing":
                draft.faults.append(f"{place} is missing")
            else:
                draft.faults.append(f"{place} ({reprlib.repr(detail['input'])}): {detail['msg']}")
        return None


def extend_context(draft: Draft) -> None:
    """Qwen's instructions add YaRN to a config, and leave its context as it was."""
    scaling, context = draft.values.get("rope_scaling"), draft.size("maximum_context")
    if isinstance(scaling, YarnScaling) and context == scaling.original_context:
        extended = max(context, int(context * scaling.factor))
        draft.set("maximum_context", extended, f"{draft.names['maximum_context']} x YaRN's factor")
