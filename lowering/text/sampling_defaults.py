"""How the publisher wants tokens to be picked, as generation_config.json records it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from lowering.text.files import read_json

GENERATION_FILE = "generation_config.json"

_Share = Annotated[float, Field(ge=0, le=1)]
_TRANSFORMERS_TOP_K = 50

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


@dataclass(frozen=True)
class _File:
    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    top_k: int | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None


def read_sampling_defaults(folder: Path) -> SamplingDefaults:
    """Read them as transformers does, except that a sampling setting alone also turns it on."""
    file = read_json(folder / GENERATION_FILE, _File)
    temperature = 1.0 if file.temperature is None else file.temperature
    top_p = 1.0 if file.top_p is None else file.top_p
    # transformers 4 could save its own defaults, which ask for nothing.
    asks = temperature != 1 or top_p != 1 or file.min_p or file.top_k not in (None, 0, -1, 50)
    samples = asks if file.do_sample is None else file.do_sample
    top_k = _TRANSFORMERS_TOP_K if file.top_k is None and file.do_sample else file.top_k
    return SamplingDefaults(
        temperature=temperature if samples and top_p else 0.0,  # a top_p of 0 keeps one token
        top_k=top_k if top_k and top_k > 0 else None,
        top_p=top_p or 1.0,
        min_p=file.min_p or 0.0,
        repetition_penalty=file.repetition_penalty or 1.0,
    )


def settings_not_applied(folder: Path) -> list[str]:
    """Name the settings in the file that change transformers' text and not ours."""
    file = read_json(folder / GENERATION_FILE, dict[str, Any])
    return [key for key, off in _NOT_APPLIED.items() if file.get(key) not in (None, off)]
