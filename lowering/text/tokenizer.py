"""Text to the publisher's token ids, and ids back to text, at once or as they arrive."""

import codecs
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lowering.errors import LoweringError
from lowering.text.json_vocabulary import JsonVocabulary, read_json_vocabulary
from lowering.text.sentencepiece_vocabulary import SentencePieceVocabulary
from lowering.text.settings import read_settings
from lowering.text.tekken import read_tekken
from lowering.text.vocabulary import Vocabulary

_MISTRAL_VERSIONS = ("v7m1", "v7", "v3m1", "v3", "v2", "v1")
VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    *(f"tokenizer.model.{version}" for version in _MISTRAL_VERSIONS),
)
"""The first of these that a folder has is its vocabulary."""


class TextStream:
    """The text that follows a prompt. A character that is split over tokens waits for its end."""

    def __init__(
        self, vocabulary: Vocabulary, prompt_ids: Sequence[int], skip_special_tokens: bool = True
    ) -> None:
        self._vocabulary = vocabulary
        self._skips_special_tokens = skip_special_tokens
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._opens_text = not any(self._spell(token, False) for token in prompt_ids)

    def push(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        spelling = self._spell(token, self._opens_text)
        if self._opens_text:
            self._opens_text = not self._spell(token, False)
        return self._characters.decode(spelling)

    def finish(self) -> str:
        """U+FFFD if the last token stopped inside a character, and otherwise nothing."""
        return self._characters.decode(b"", final=True)

    def _spell(self, token: int, opens_text: bool) -> bytes:
        if self._skips_special_tokens and self._vocabulary.is_special(token):
            return b""
        return self._vocabulary.spell(token, opens_text)


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    end_token: int | None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Special tokens in the text are read. BOS is not added to text that starts with it."""
        require_unicode(text)
        ids = self.vocabulary.encode(text, add_special_tokens)
        added_first = self.vocabulary.encode("", add_special_tokens)[:1]
        return ids[1:] if ids[:2] == 2 * added_first else ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Return the text of some ids. Those that the vocabulary lacks are left out."""
        stream = self.stream((), skip_special_tokens)
        return "".join(map(stream.push, ids)) + stream.finish()

    def stream(self, prompt_ids: Sequence[int], skip_special_tokens: bool = True) -> TextStream:
        return TextStream(self.vocabulary, prompt_ids, skip_special_tokens)


def require_unicode(text: str, name: str = "the text") -> None:
    """Refuse a lone surrogate, which is what Python makes of a byte that is not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise LoweringError(
            f"{name} is not valid Unicode: {text[error.start]!a} at character {error.start}"
        ) from error


def find_vocabulary(folder: Path) -> Path | None:
    return next(filter(os.path.lexists, (folder / name for name in VOCABULARY_FILES)), None)


def load_tokenizer(folder: Path) -> Tokenizer:
    settings = read_settings(folder)
    if (path := find_vocabulary(folder)) is None:
        raise LoweringError(
            f"{folder}: has no tokenizer.json or tokenizer.model, so it takes token ids, not text"
        )
    vocabulary: Vocabulary
    if path.name == "tokenizer.json":
        vocabulary = read_json_vocabulary(path, settings)
    elif path.name == "tekken.json":
        vocabulary = JsonVocabulary(read_tekken(path), as_published=False)
    else:
        vocabulary = SentencePieceVocabulary(path, settings)
    end = settings.roles.get("eos_token")
    return Tokenizer(vocabulary, vocabulary.find(end) if end else None)
