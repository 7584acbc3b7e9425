"""The tokens that a verification runs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowering.errors import LoweringError
from lowering.model.spec import BaseSpec
from lowering.runtime.token_ids import checked_rows
from lowering.text.files import read_text
from lowering.text.tokenizer import load_tokenizer

_SEEDED_TOKENS, _MOST_TEXT_TOKENS, _STEPS = 192, 2048, 32
_TOKENIZER_FILES = {"tokenizer.json", "tokenizer.model"}
PASSAGE = """\
The ferry left the harbour at ten past six, as it had every morning for thirty-one years. Marta, \
who kept the timetable, wrote down the wind, the tide and the number of passengers: 47 on Monday, \
52 on Tuesday, and only 9 on the day of the storm. "Why count them at all?" her nephew asked. \
"Because the same number has to get off at the other side," she said.

That evening he wrote a program to do it for her:

def missing(boarded, landed):
    return sorted(set(boarded) - set(landed))

Tides are caused mainly by the Moon, whose gravity pulls harder on the near side of the Earth than \
on the far side. Most coasts therefore see two high tides a day, about 12 hours and 25 minutes \
apart. When the Sun and the Moon are in line, the tides are larger, and the ferry has to wait. \
Marta read the program twice, thanked her nephew, and explained that"""


@dataclass(frozen=True)
class Probe:
    prompt: list[int]
    text_tokens: int
    """The prompt starts with this many tokens of text, and goes on with seeded ids."""
    steps: int
    """How many cached steps follow it."""


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZER_FILES)


def tokens_past(window: int) -> int:
    """Enough for a ring to wrap. The longer a window, the more it takes to see one key in it."""
    return max(64, window // 4)


def choose_probe(folder: Path, spec: BaseSpec, text: Path | None, tokens: int | None) -> Probe:
    """Unless `tokens` says otherwise, the prompt passes every window and LongRoPE's switch."""
    decoder, context = spec.decoder(), spec.maximum_context
    window, switch = max(window or 0 for window in decoder.windows()), decoder.rope_switch or 0
    if context < 2:
        raise LoweringError(f"a context of {context} token is too short to verify")
    if tokens is not None and not 2 <= tokens <= context:
        raise LoweringError(f"tokens ({tokens}) is not from 2 to the context of {context}")
    ids = _text_ids(folder, text)
    if tokens is None:
        wanted = max(min(len(ids), _MOST_TEXT_TOKENS) or _SEEDED_TOKENS, 2)
        wanted = max(wanted, window + tokens_past(window) if window else 0, switch + 1)
        tokens = min(wanted, max(context - min(_STEPS, context // 4), window + 1))
    ids = ids[:tokens]
    prompt = ids + np.random.default_rng(0).integers(spec.vocabulary_size, size=tokens).tolist()
    checked_rows([prompt], spec.vocabulary_size)
    end = min(switch, context) if tokens <= switch else context  # no step crosses the switch
    return Probe(prompt[:tokens], len(ids), min(_STEPS, end - tokens))


def _text_ids(folder: Path, text: Path | None) -> list[int]:
    if text is None and not has_tokenizer(folder):
        return []
    ids = load_tokenizer(folder).encode(PASSAGE if text is None else read_text(text))
    if text is not None and len(ids) < 2:
        raise LoweringError(f"{text}: a perplexity needs two tokens or more, not {len(ids)}")
    return ids
