"""Theta and rope scaling, in the spellings of transformers 4 and 5."""

import reprlib
from typing import Any

from lowering.readers.draft import Draft
from lowering.readers.scaling import extend_context, validated_scaling
from lowering.rope import RopeScaling
from lowering.text.files import Document

_ORIGINAL_CONTEXT = "original_max_position_embeddings"

# For each rope type, the key of each of its scaling's fields.
_KEYS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "original_context": _ORIGINAL_CONTEXT,
        "low_frequency_factor": "low_freq_factor",
        "high_frequency_factor": "high_freq_factor",
    },
    "yarn": {
        "factor": "factor",
        "original_context": _ORIGINAL_CONTEXT,
        "beta_fast": "beta_fast",
        "beta_slow": "beta_slow",
        "truncate": "truncate",
        "attention_factor": "attention_factor",
        "mscale": "mscale",
        "mscale_all_dim": "mscale_all_dim",
    },
}
_KEYS_OF_ANY_TYPE = {"rope_type", "type", "rope_theta", _ORIGINAL_CONTEXT, "finetuned"}

# Keys that transformers ignores and other runtimes apply. At 1 they change nothing in any.
_NEUTRAL_AT_ONE = ("partial_rotary_factor", "attn_factor", "extrapolation_factor")


def read_rope(draft: Draft) -> None:
    draft.take("rope_theta", "rope_theta")
    theta = draft.values["rope_theta"]
    readings = []
    for name in ("rope_parameters", "rope_scaling"):
        if block := draft.parse(name, dict[str, Any] | None):
            _read_theta(draft, name, block)
            draft.set("rope_scaling", _scaling(draft, name, block), name)
            readings.append((block.get("rope_theta", theta), draft.values["rope_scaling"]))
    if len(readings) == 2 and readings[0] != readings[1]:
        draft.refuse("rope_parameters and rope_scaling disagree; keep one of them")
    extend_context(draft)


def _read_theta(draft: Draft, name: str, block: Document) -> None:
    if "rope_theta" not in block:
        return
    theta, place = block["rope_theta"], f"{name}.rope_theta"
    if draft.document.get("rope_theta") not in (None, theta):
        # transformers 4 reads one and transformers 5 the other.
        draft.refuse(f"{draft.show('rope_theta')} and {place} ({reprlib.repr(theta)}) disagree")
    draft.set("rope_theta", theta, place)


def _scaling(draft: Draft, name: str, block: Document) -> RopeScaling | None:
    type_key = "rope_type" if "rope_type" in block else "type"
    kind = str(block.get(type_key, "default"))
    if kind not in _KEYS:
        draft.refuse(
            f"{name}.{type_key} ({kind!r}) is not supported; "
            f"the supported ones are {', '.join(_KEYS)}"
        )
        return None

    # A null stands for the default, except that transformers reads a null `truncate` as false.
    given = {key: value for key, value in block.items() if value is not None or key == "truncate"}
    known = {*_KEYS_OF_ANY_TYPE, *_KEYS[kind].values()}
    draft.refuse(
        *(
            f"{name}.{key} ({reprlib.repr(value)}) is not supported with rope type {kind!r}"
            for key, value in given.items()
            if key not in known and not (key in _NEUTRAL_AT_ONE and value == 1)
        )
    )
    if kind == "default":
        return None

    # As in transformers, an original context beside the block goes before the one inside it.
    given[_ORIGINAL_CONTEXT] = draft.document.get(
        _ORIGINAL_CONTEXT, given.get(_ORIGINAL_CONTEXT, draft.get("max_position_embeddings"))
    )
    if kind == "yarn" and block.get("factor", 1) is None:
        # As in transformers, a null factor is how far the context was stretched.
        context, original = draft.size("maximum_context"), given[_ORIGINAL_CONTEXT]
        if context and isinstance(original, int | float) and original > 0:
            given["factor"] = context / original
    return validated_scaling(draft, name, kind, _KEYS[kind], given)
