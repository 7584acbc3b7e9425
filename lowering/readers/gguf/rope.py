"""Rope scaling, which GGUF keeps in metadata, or for Llama 3 in a tensor of divisors."""

import math

import numpy as np

from lowering.passes.checks.validate_sizes import LIMITS
from lowering.readers.draft import Draft
from lowering.readers.gguf.header import Header
from lowering.readers.gguf.weights import PLAIN_TYPES
from lowering.readers.scaling import extend_context, validated_scaling
from lowering.rope import LinearScaling, PerPairScaling, YarnScaling, yarn_amplitude

DIVISORS = "rope_freqs.weight"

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


def read_rope(draft: Draft, prefix: str, header: Header) -> None:
    name = f"{prefix}.rope.scaling"
    given = {
        "factor": draft.get(f"{prefix}.{_OLD_FACTOR}"),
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
    if DIVISORS in header.tensors:
        _read_divisors(draft, header)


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


def _read_divisors(draft: Draft, header: Header) -> None:
    tensor, scaling = header.tensors[DIVISORS], draft.values.get("rope_scaling")
    shape = tensor.shape
    if tensor.kind not in PLAIN_TYPES or len(shape) != 1 or shape[0] > LIMITS["head_width"]:
        draft.refuse(
            f"tensor {DIVISORS} ({tensor.kind.name}, {list(shape)}) is not a number for each pair"
        )
    elif isinstance(scaling, YarnScaling):
        draft.refuse(f"tensor {DIVISORS} is not supported together with YaRN")
    else:
        factor = scaling.factor if isinstance(scaling, LinearScaling) else 1
        divisors = np.frombuffer(tensor.peek(), PLAIN_TYPES[tensor.kind]).tolist()
        draft.set("rope_scaling", PerPairScaling(tuple(factor * one for one in divisors)), DIVISORS)
