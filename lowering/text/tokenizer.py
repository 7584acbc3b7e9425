"""Text to the publisher's token ids, and ids back to text, at once or as they arrive."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lowering.passes.errors import LoweringError
from lowering.text.json_vocabulary import read_json_vocabulary
from lowering.text.sentencepiece_vocabulary import SentencePieceVocabulary
from lowering.text.settings import read_settings, with_default_roles


class Vocabulary(Protocol):
    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def find(self, piece: str) -> int | None:
        """The id of the token that is written exactly so."""

    def spell(self, token: int, opens_text: bool) -> bytes:
        """A token's share of the UTF-8 text. Special and unknown tokens have none."""


class TextStream:
    """The text that follows a prompt. A character that is split over tokens waits for its end."""

    def __init__(self, vocabulary: Vocabulary, prompt_ids: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._opens_text = not any(vocabulary.spell(token, False) for token in prompt_ids)

    def push(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        spelling = self._vocabulary.spell(token, self._opens_text)
        if self._opens_text:
            self._opens_text = not self._vocabulary.spell(token, False)
        return self._characters.decode(spelling)

    def finish(self) -> str:
        """U+FFFD if the last token stopped inside a character, and otherwise nothing."""
        return self._characters.decode(b"", final=True)


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    end_token: int | None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Special tokens in the text are read. BOS is not added to text that starts with it."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LoweringError(
                f"the text is not valid Unicode: {text[error.start]!a} at character {error.start}"
            ) from error
        ids = self.vocabulary.encode(text, add_special_tokens)
        added_first = self.vocabulary.encode("", add_special_tokens)[:1]
        return ids[1:] if ids[:2] == 2 * added_first else ids

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens, and ids that the vocabulary lacks, are left out."""
        stream = self.stream(())
        return "".join(map(stream.push, ids)) + stream.finish()

    def stream(self, prompt_ids: Sequence[int]) -> TextStream:
        return TextStream(self.vocabulary, prompt_ids)


def load_tokenizer(folder: Path) -> Tokenizer:
    settings = read_settings(folder)
    vocabulary: Vocabulary
    if (path := folder / "tokenizer.json").exists():
        vocabulary = read_json_vocabulary(path, settings)
    elif (path := folder / "tokenizer.model").exists():
        settings = with_default_roles(settings)
        vocabulary = SentencePieceVocabulary(path, settings)
    else:
        raise LoweringError(
            f"{folder}: has no tokenizer.json or tokenizer.model, so it takes token ids, not text"
        )
    end = settings.roles.get("eos_token")
    return Tokenizer(vocabulary, vocabulary.find(end) if end else None)
