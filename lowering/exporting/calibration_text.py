"""The tokens that an export is calibrated on: the user's text, and then the model's own."""

from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.runtime.sampling import Sampling
from lowering.runtime.sequence import grouped_sequences, next_logits
from lowering.runtime.session import Session
from lowering.runtime.token_ids import checked_rows
from lowering.text.chat import load_chat_template
from lowering.text.files import read_text
from lowering.text.tokenizer import find_vocabulary, load_tokenizer

_TEXT_TOKENS = 256
_MOST_TEXTS, _FEWEST_TEXTS = 64, 4
_TOKENS_FOR_A_CHANNEL = 32  # of the model's width; past this, more text changes little
_TEXTS_AT_ONCE = 16
_MOST_CHARACTERS_A_TOKEN = 16

_BEGINNINGS = ("The", "def", "In", "#include", "Q:", "She", "<html>", "Der", "1.", "import", "We")
_REQUESTS = (
    "Tell me a story.",
    "Explain an idea from science.",
    "Write a useful program, and say how it works.",
    "Pose a problem in mathematics, and solve it.",
    "Give me some practical advice.",
    "Describe an event in history.",
    "Write a letter.",
)


def text_shape(model_width: int, context: int) -> tuple[int, int]:
    """Give the number of texts, and the tokens in each."""
    count = model_width * _TOKENS_FOR_A_CHANNEL // _TEXT_TOKENS
    return min(max(count, _FEWEST_TEXTS), _MOST_TEXTS), min(_TEXT_TOKENS, context)


def users_texts(
    file: Path, folder: Path, shape: tuple[int, int], vocabulary_size: int
) -> list[list[int]]:
    """Cut up a file, with the tokenizer in `folder`. A long one is sampled evenly throughout."""
    (count, length), text = shape, read_text(file)
    if not text.strip():
        raise LoweringError(f"{file}: has no text to calibrate on")
    if find_vocabulary(folder) is None:
        raise LoweringError(f"{file}: cannot be used, as the source has no tokenizer")
    tokenizer, most = load_tokenizer(folder), length * _MOST_CHARACTERS_A_TOKEN
    if len(text) > count * most:
        starts = np.linspace(0, len(text) - most, count, dtype=int)
        text = "\n".join(text[start : start + most] for start in starts)
    ids, first = tokenizer.encode(text, add_special_tokens=False), tokenizer.encode("")[:1]
    checked_rows([ids], vocabulary_size)
    step = max(length - len(first), len(ids) // count, 1)
    return [(first + ids[at : at + length])[:length] for at in range(0, len(ids), step)][:count]


def completed(
    texts: list[list[int]],
    shape: tuple[int, int],
    author: Callable[[], Session],
    progress: Callable[[int, int], None],
) -> NDArray[np.int64]:
    """Have the model write on until the texts have that shape. It samples with a fixed seed."""
    (count, length), random = shape, np.random.default_rng(0)
    if list(map(len, texts)) == [length] * count:
        return np.array(texts)
    session = author()
    openings = islice(cycle(_openings(session, random)), count - len(texts))
    texts = [*map(list, texts), *(opening[: max(length // 2, 1)] for opening in openings)]
    short = [text for text in texts if len(text) < length]
    sampling, total = Sampling(temperature=1), sum(length - len(text) for text in short)
    for first in range(0, len(short), _TEXTS_AT_ONCE):
        some = short[first : first + _TEXTS_AT_ONCE]
        for group, sequences in grouped_sequences(session.engine, list(map(len, some)), length):
            going = dict(zip(sequences, (some[i] for i in group), strict=True))
            while going := {one: text for one, text in going.items() if len(text) < length}:
                new = [text[len(one) :] for one, text in going.items()]
                for text, logits in zip(going.values(), next_logits([*going], new), strict=True):
                    text.append(sampling.pick(logits, random))
                progress(total - sum(length - len(text) for text in short), total)
    return np.array(texts)


def _openings(session: Session, random: np.random.Generator) -> list[list[int]]:
    """Give chat requests and first words in turn, or random tokens if there is no tokenizer."""
    folder, size = session.engine.folder, session.interface.vocabulary_size
    chance: list[list[int]] = random.integers(size, size=(_MOST_TEXTS, 1)).tolist()
    if find_vocabulary(folder) is None:
        return chance
    tokenizer, template = session.tokenizer, load_chat_template(folder)
    openings = []
    for beginning, request in zip(_BEGINNINGS, cycle(_REQUESTS)):
        chat = [{"role": "user", "content": request}]
        asked = template.encode(tokenizer, chat) if template else tokenizer.encode(request)
        openings += [tokenizer.encode(beginning), asked]
    return [ids for ids in openings if ids and max(ids) < size] or chance
