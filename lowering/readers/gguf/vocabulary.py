"""What GGUF metadata says of a tokenizer."""

import reprlib
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

from gguf import TokenType
from pydantic import BaseModel, ConfigDict, FailFast, Field

from lowering.errors import refuse
from lowering.text.files import Document, reading

_PREFIX = "tokenizer.ggml."
_ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_NO_TOKEN = (-1, 2**32 - 1)
_CHECKED_IDS = {f"{role}_token_id" for role in ("bos", "eos", "eot", "eom", "unknown", "padding")}


class Vocabulary(BaseModel):
    """By the keys after "tokenizer.ggml.". None leaves a choice to the kind of tokenizer."""

    model_config = ConfigDict(alias_generator=lambda field: _PREFIX + field, frozen=True)

    model: str = "none"
    pre: str = "default"
    tokens: Annotated[list[str], FailFast()] = []
    token_type: Annotated[list[int], FailFast()] = []
    scores: Annotated[list[float], FailFast()] = []
    merges: Annotated[list[str], FailFast()] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    eos_token_ids: list[int] = []
    fim_pad_token_id: int | None = None
    fim_rep_token_id: int | None = None
    fim_sep_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    remove_extra_whitespaces: bool = False
    prepend_scheme: str = Field("always", alias="tokenizer.ggml.metaspace.prepend_scheme")
    nfc: bool | None = Field(None, alias="tokenizer.ggml.normalizer.nfc")
    architecture: str = Field("", alias="general.architecture")
    chat_template: str = Field("", alias="tokenizer.chat_template")
    tool_use_template: str = Field("", alias="tokenizer.chat_template.tool_use")

    @property
    def types(self) -> list[int]:
        """One for each token. A file that is stripped of its tokens may keep their types."""
        return self.token_type[: len(self.tokens)] or [TokenType.NORMAL] * len(self.tokens)

    @property
    def kind(self) -> str:
        """Ollama's converter gives Gemma 4's vocabulary the model `llama`."""
        return "gemma4" if self.pre == "gemma4" and self.merges else self.model

    def added_tokens(self) -> dict[int, bool]:
        """The tokens that are cut out of a text first, and whether each is a special one."""
        roles = {self.bos_token_id, self.eos_token_id}
        return {
            token: kind != TokenType.USER_DEFINED or token in roles
            for token, kind in enumerate(self.types)
            if (kind in _ADDED_TYPES or token in roles) and self.tokens[token]
        }


def read_vocabulary(origin: str, metadata: Document) -> Vocabulary:
    if metadata.get(f"{_PREFIX}model") == "llama":  # SentencePiece has usual ids for these
        metadata = {f"{_PREFIX}bos_token_id": 1, f"{_PREFIX}eos_token_id": 2} | metadata
    given = {key: value for key, value in metadata.items() if value not in _NO_TOKEN}
    with reading(origin):
        vocabulary = Vocabulary.model_validate(given)
    if vocabulary.tokens:
        refuse(origin, (_PREFIX + fault for fault in _faults(vocabulary)))
    return vocabulary


def _faults(vocabulary: Vocabulary) -> Iterator[str]:
    count = len(vocabulary.tokens)
    for key, value in vocabulary:
        if key in ("token_type", "scores") and len(value) not in (0, count):
            yield f"{key} has {len(value)} entries for {count} tokens"
        elif key in _CHECKED_IDS and value is not None and not 0 <= value < count:
            yield f"{key} ({value}) is not one of the {count} tokens"
    for text, copies in Counter(filter(None, vocabulary.tokens)).items():
        if copies > 1:
            yield f"tokens has {reprlib.repr(text)} {copies} times"
