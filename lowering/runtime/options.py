"""The options that every method which writes text takes, and their defaults."""

import difflib
from typing import TypedDict

from lowering.errors import LoweringError
from lowering.runtime.sampling import Sampling
from lowering.text.sampling_defaults import SamplingDefaults


class Options(TypedDict, total=False):
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    guess: bool
    skip_special_tokens: bool


_NAMES = ("max_new_tokens", "temperature", *Options.__annotations__)


def read_options(
    temperature: float | None, options: Options, defaults: SamplingDefaults
) -> Sampling:
    """Refuse unknown options, and return how to pick tokens: greedily, unless asked not to."""
    for name in sorted(options.keys() - set(_NAMES)):
        hints = [f"did you mean {near}?" for near in difflib.get_close_matches(name, _NAMES, 1)]
        hints += [f"they are {', '.join(_NAMES)}, and a template's go in chat_template_kwargs"]
        raise LoweringError(f"{name} is not an option; {hints[0]}")
    top_k, top_p, min_p = options.get("top_k"), options.get("top_p"), options.get("min_p")
    penalty = options.get("repetition_penalty")
    if temperature is None:
        samples = any(limit is not None for limit in (top_k, top_p, min_p))
        temperature = (defaults.temperature or 1.0) if samples else 0.0
    return Sampling(
        temperature,
        top_k,
        1.0 if top_p is None else top_p,
        0.0 if min_p is None else min_p,
        defaults.repetition_penalty if penalty is None else penalty,
    )
