"""Rope scaling, which GGUF keeps in metadata, or for Llama 3 in a tensor of divisors."""

import math

from lowering.readers.draft import Draft
from lowering.readers.gguf.draft import GgufDraft
from lowering.readers.scaling import extend_context, validated_scaling
from lowering.rope import LinearScaling, PerPairScaling, YarnScaling, yarn_amplitude

DIVISORS = "rope_freqs.weight"
ROTATED_WIDTH = "rope.dimension_count"
ORIGINAL_CONTEXT = "rope.scaling.original_context_length"

# For each type of scaling, the key of each of its fields, after "rope.scaling.".
_KEYS = {
    "linear": {"factor": "factor"},
    "yarn": {
        "factor": "factor",
        "original_context": "original_context_length",
        "beta_fast": "yarn_beta_fast",
        "beta_slow": "yarn_beta_slow",
        "truncate": "yarn_truncate",
    },
}
_OLD_FACTOR = "rope.scale_linear"
_AMPLITUDE = "yarn_attn_factor"
ROPE_KEYS = {
    _OLD_FACTOR,
    *(f"rope.scaling.{key}" for key in ("type", "finetuned", _AMPLITUDE, *_KEYS["yarn"].values())),
}


def read_rope(draft: GgufDraft) -> None:
    name = draft.key("rope.scaling")
    given = {
        "factor": draft.get(draft.key(_OLD_FACTOR)),
        "original_context_length": draft.values.get("maximum_context"),
    } | {key.removeprefix(f"{name}."): value for key, value in draft.document.items()}
    # As in llama.cpp, a factor with no type is linear, and a factor of 0 is none.
    kind = str(draft.document.get(f"{name}.type", "linear"))
    if kind not in ("none", *_KEYS):
        draft.refuse(
            f"{draft.show(f'{name}.type')} is not supported; "
            f"the supported ones are none, {', '.join(_KEYS)}"
        )
    elif kind == "yarn" or (kind == "linear" and given["factor"] not in (None, 0, 1)):
        draft.set("rope_scaling", validated_scaling(draft, name, kind, _KEYS[kind], given), name)
        extend_context(draft)
        _check_amplitude(draft, f"{name}.{_AMPLITUDE}")
    if DIVISORS in draft.tensors:
        _read_divisors(draft)


def share_of(part: int, whole: int) -> float:
    """Give the share that a rope multiplies by `whole` and rounds down, to get `part` again."""
    share = part / whole
    return share if int(share * whole) == part else math.nextafter(share, math.inf)


def _check_amplitude(draft: Draft, key: str) -> None:
    """Accept the key only where it restates the amplitude that llama.cpp derives without it.

    The converter fills it from `attention_factor`, which is the amplitude, or from `attn_factor`,
    which multiplies the derived one. Even 1 has two meanings, and the file does not say which.
    """
    scaling, given = draft.values["rope_scaling"], draft.parse(key, float | None)
    if isinstance(scaling, YarnScaling) and given is not None:
        derived = yarn_amplitude(scaling)
        if not math.isclose(given, derived, rel_tol=1e-4):
            draft.refuse(
                f"{draft.show(key)} may be YaRN's amplitude or a multiplier of it, and llama.cpp "
                f"uses {derived:.4f} either way; export the model's safetensors"
            )


def _read_divisors(draft: GgufDraft) -> None:
    divisors, scaling = draft.for_each_pair(DIVISORS), draft.values.get("rope_scaling")
    if isinstance(scaling, YarnScaling):
        draft.refuse(f"tensor {DIVISORS} is not supported together with YaRN")
    elif divisors is not None:
        factor = scaling.factor if isinstance(scaling, LinearScaling) else 1
        draft.set("rope_scaling", PerPairScaling(tuple(factor * one for one in divisors)), DIVISORS)
