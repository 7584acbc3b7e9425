"""Rope scaling, from a file that has its own names for the fields."""

from collections.abc import Mapping

from pydantic import TypeAdapter, ValidationError

from lowering.errors import type_faults
from lowering.readers.draft import Draft
from lowering.rope import RopeScaling, YarnScaling
from lowering.text.files import Document

_SCALING: TypeAdapter[RopeScaling] = TypeAdapter(RopeScaling)


def validated_scaling(
    draft: Draft, name: str, kind: str, keys: Mapping[str, str], given: Document
) -> RopeScaling | None:
    """Make a rope scaling from the file's keys, or record its faults.

    It is checked here because validation does not know the names inside the file's rope block.
    """
    fields = {field: given[key] for field, key in keys.items() if key in given}
    try:
        return _SCALING.validate_python({"kind": kind, **fields})
    except ValidationError as error:
        absent = {f"{name}.{key}" for key in keys.values() if key not in given}
        # A path starts with the kind, and has no more if the fault is between fields.
        for fault in type_faults(
            error, lambda path: ".".join([name, *(keys.get(f, f) for f in path[1:])])
        ):
            draft.refuse(f"{fault.place} is missing" if fault.place in absent else fault)
        return None


def extend_context(draft: Draft) -> None:
    """Multiply the context by YaRN's factor, if the config still gives the original one.

    Qwen's instructions add YaRN to a config, and leave its context as it was.
    """
    scaling, context = draft.values.get("rope_scaling"), draft.size("maximum_context")
    if isinstance(scaling, YarnScaling) and context == scaling.original_context:
        extended = max(context, int(context * scaling.factor))
        draft.set("maximum_context", extended, f"{draft.names['maximum_context']} x YaRN's factor")
