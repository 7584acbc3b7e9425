"""Theta and rope scaling, in the spellings of transformers 4 and 5."""

import operator
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from lowering.readers.draft import Draft
from lowering.readers.family import HuggingFace
from lowering.readers.scaling import extend_context, validated_scaling
from lowering.rope import RopeScaling
from lowering.text.files import Document

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_FULL, _WINDOWED = "rope_parameters.full_attention", "rope_parameters.sliding_attention"
_Block = dict[str, Any] | None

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
    "longrope": {
        "short_divisors": "short_factor",
        "long_divisors": "long_factor",
        "original_context": _ORIGINAL_CONTEXT,
        "factor": "factor",
        "attention_factor": "attention_factor",
    },
    "proportional": {"turning_share": "partial_rotary_factor", "factor": "factor"},
}
_KEYS_OF_ANY_TYPE = {"rope_type", "type", "rope_theta", _ORIGINAL_CONTEXT, "finetuned"}

# Keys that transformers ignores and other runtimes apply. At 1 they change nothing in any.
_NEUTRAL_AT_ONE = ("partial_rotary_factor", "attn_factor", "extrapolation_factor")


def read_rope(draft: Draft, family: HuggingFace) -> None:
    blocks = {name: draft.parse(name, _Block) for name in ("rope_parameters", "rope_scaling")}
    if not any(blocks.values()):
        blocks["rope_parameters"] = draft.defaults.get("rope_parameters")
    if family.window_theta:
        by_type = _by_layer_type(draft, blocks.pop("rope_parameters") or {})
        _read_one(draft, family, "window_", family.window_theta, {_WINDOWED: by_type[_WINDOWED]})
        blocks[_FULL] = by_type[_FULL]
    _read_one(draft, family, "", "rope_theta", blocks)
    extend_context(draft)


def _by_layer_type(draft: Draft, nested: Document) -> dict[str, Any]:
    blocks = {f"rope_parameters.{kind}": block for kind, block in nested.items()}
    if blocks.keys() <= {_FULL, _WINDOWED} and all(
        isinstance(x, dict | None) for x in blocks.values()
    ):
        return {_FULL: None, _WINDOWED: None} | blocks
    draft.refuse(
        "rope_parameters must hold a block for full_attention and for sliding_attention; put "
        "its settings inside the first, and only rope_theta inside the second"
    )
    return {_FULL: None, _WINDOWED: None}


def _read_one(
    draft: Draft, family: HuggingFace, prefix: str, theta_key: str, blocks: Mapping[str, _Block]
) -> None:
    """Read a rope that any of these blocks may spell, into the fields with this prefix."""
    draft.take(theta_field := f"{prefix}rope_theta", theta_key)
    theta, readings = draft.values.get(theta_field), {}
    for name, block in blocks.items():
        if not block:
            continue
        if "rope_theta" in block:
            inner, place = block["rope_theta"], f"{name}.rope_theta"
            if draft.document.get(theta_key) not in (None, inner):
                # transformers 4 reads one and transformers 5 the other.
                draft.refuse(
                    f"{draft.show(theta_key)} and {place} ({reprlib.repr(inner)}) disagree"
                )
            draft.set(theta_field, inner, place)
        for key, field in family.rope_keys.items():
            if field and key in block:
                draft.set(field, block[key], f"{name}.{key}")
        scaling = _scaling(draft, name, block, family.rope_keys)
        draft.set(f"{prefix}rope_scaling", scaling, name)
        readings[name] = block.get("rope_theta", theta), scaling
    if len(readings) == 2 and operator.ne(*readings.values()):
        draft.refuse(f"{' and '.join(sorted(readings))} disagree; keep one of them")


def _scaling(
    draft: Draft, name: str, block: Document, own_keys: Iterable[str]
) -> RopeScaling | None:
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
    known = {*_KEYS_OF_ANY_TYPE, *_KEYS[kind].values(), *own_keys}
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
    given[_ORIGINAL_CONTEXT] = {**draft.defaults, **draft.document}.get(
        _ORIGINAL_CONTEXT, given.get(_ORIGINAL_CONTEXT, draft.get("max_position_embeddings"))
    )
    if "factor" not in given and (kind == "longrope" or (kind == "yarn" and "factor" in block)):
        # As in transformers, a null factor is how far the context was stretched.
        context, original = draft.size("maximum_context"), given[_ORIGINAL_CONTEXT]
        if context and isinstance(original, int | float) and original > 0:
            given["factor"] = context / original
    return validated_scaling(draft, name, kind, _KEYS[kind], given)
