"""How the publisher wants tokens to be picked, as generation_config.json records it."""

import reprlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from lowering.text.files import Document, read_document

GENERATION_FILE = "generation_config.json"

_Share = Annotated[float, Field(ge=0, le=1)]
_TRANSFORMERS_TOP_K = 50

_APPLIED: dict[str, Any] = {
    "do_sample": bool,
    "temperature": Annotated[float, Field(ge=0, allow_inf_nan=False)],
    "top_k": int,
    "top_p": _Share,
    "min_p": _Share,
    "repetition_penalty": Annotated[float, Field(gt=0, allow_inf_nan=False)],
}
# Settings that change which token transformers picks, with the values that leave them off.
_NOT_APPLIED: dict[str, object] = {
    "num_beams": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
}


@dataclass(frozen=True)
class SamplingDefaults:
    """The values for `Session`'s options of the same names. Without the file, they are greedy."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


def read_sampling_defaults(folder: Path) -> SamplingDefaults:
    """Read them as transformers does, except that a sampling setting alone also turns it on."""
    given = _usable(_document(folder))
    temperature, top_p = given.get("temperature", 1.0), given.get("top_p", 1.0)
    top_k = given.get("top_k", _TRANSFORMERS_TOP_K if given.get("do_sample") else 0)
    min_p = given.get("min_p", 0.0)
    # transformers 4 could save its own defaults, which ask for nothing.
    asks = temperature != 1 or top_p != 1 or min_p or top_k not in (-1, 0, _TRANSFORMERS_TOP_K)
    samples = given.get("do_sample", asks) and top_p > 0  # a top_p of 0 keeps one token
    return SamplingDefaults(
        temperature=temperature if samples else 0.0,
        top_k=top_k if top_k > 0 else None,
        top_p=top_p or 1.0,
        min_p=min_p,
        repetition_penalty=given.get("repetition_penalty", 1.0),
    )


def settings_not_applied(folder: Path) -> list[str]:
    """Name the settings that we lack, and those whose values mean nothing."""
    document = _document(folder)
    lacking = [key for key, off in _NOT_APPLIED.items() if document.get(key, off) != off]
    unusable = [key for key in _APPLIED if key in document.keys() - _usable(document)]
    return [f"{key} ({reprlib.repr(document[key])})" for key in (*unusable, *lacking)]


def _document(folder: Path) -> Document:
    path = folder / GENERATION_FILE
    document = read_document(path, path) if path.exists() else {}
    return {key: value for key, value in document.items() if value is not None}


def _usable(document: Document) -> Document:
    """Keep the valid settings. Checkpoints are published with others, which go unused there too."""
    usable = {}
    for key in _APPLIED.keys() & document:
        with suppress(ValidationError):
            usable[key] = TypeAdapter(_APPLIED[key]).validate_python(document[key])
    return usable
