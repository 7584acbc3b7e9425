"""A lone SentencePiece model, wrapped as its publisher's tokenizer class wraps it.

The model file knows nothing of added tokens, BOS, or the space that follows a special token.
Those are decided by the class, which is code that we never run.
"""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from lowering.errors import LoweringError
from lowering.text.files import read_bytes, reading
from lowering.text.settings import AddedToken, Settings
from lowering.text.vocabulary import Occurrence

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

# normalizer_spec {add_dummy_prefix: false, remove_extra_whitespaces: false} as a protocol buffer.
# Appended to a model, it overrides those two fields, for which the library has no setter.
_LEAVE_SPACES_ALONE = bytes.fromhex("1a04 1800 2000")


@dataclass(frozen=True)
class _Spacing:
    """How a tokenizer class puts a space before each stretch of plain text."""

    model_patch: bytes = b""
    at_start: str = ""
    after_added_token: str = ""


class SentencePieceVocabulary:
    def __init__(self, path: Path, settings: Settings) -> None:
        is_mistrals = path.suffix != ".model"  # as tokenizer.model.v3 is
        named = settings.tokenizer_class
        self.tokenizer_class = named if named and not is_mistrals else "LlamaTokenizer"
        self._spacing = spacing = _spacing(path, self.tokenizer_class, settings)
        self._model = SentencePieceProcessor()
        with reading(path):
            self._model.LoadFromSerializedProto(read_bytes(path, path) + spacing.model_patch)
        self._opens_with_space = self._model.Normalize(spacing.at_start + "a").startswith(_SPACE)

        # Mistral lists its control tokens, such as [INST], in the model alone.
        controls = filter(self._model.IsControl, range(len(self._model))) if is_mistrals else ()
        self.added = {
            token: AddedToken(self._model.IdToPiece(token), special=True) for token in controls
        }
        self.added |= {
            token: added
            for added in settings.special_tokens
            if (token := self._find_piece(added.content)) is not None
        } | settings.added_tokens_decoder
        self._added_ids = {added.content: token for token, added in self.added.items()}
        longest_first = sorted(filter(None, self._added_ids), key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        self.framing = (
            self._role(settings, "bos_token", settings.add_bos_token is not False),
            self._role(settings, "eos_token", settings.add_eos_token is True),
        )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        (ids, _), (before, after) = self.locate(text), self.framing
        return [*before, *ids, *after] if add_special_tokens else ids

    def locate(self, text: str) -> tuple[list[int], list[Occurrence]]:
        found = [
            Occurrence(self._added_ids[match[0]], *match.span())
            for match in self._added_pattern.finditer(text)
        ]
        return self._encode(self._model, text, found), found

    def encode_around(self, text: str, kept: Sequence[Occurrence], avoided: Set[int]) -> list[int]:
        return self._encode(_without(self._model, frozenset(avoided)), text, kept)

    def find(self, piece: str) -> int | None:
        return self._added_ids.get(piece, self._find_piece(piece))

    def is_special(self, token: int) -> bool:
        if added := self.added.get(token):
            return added.special
        return token < len(self._model) and bool(self._model.IsControl(token))

    def spell(self, token: int, opens_text: bool) -> bytes:
        if added := self.added.get(token):
            return (added.content if added.special else added.content.replace(_SPACE, " ")).encode()
        if token >= len(self._model):
            return b""
        piece: str = self._model.IdToPiece(token)
        if self._model.IsByte(token):
            return bytes.fromhex(piece[3:5])  # <0xE4>
        if opens_text and self._opens_with_space:
            piece = piece.removeprefix(_SPACE)
        return piece.replace(_SPACE, " ").encode()

    def _encode(
        self, model: SentencePieceProcessor, text: str, found: Sequence[Occurrence]
    ) -> list[int]:
        ids: list[int] = []
        for part in self._split(text, found):
            if isinstance(part, int):
                ids.append(part)
            else:
                space = self._spacing.after_added_token if ids else self._spacing.at_start
                ids += model.Encode(space + part)
        return ids

    def _split(self, text: str, found: Sequence[Occurrence]) -> list[str | int]:
        """Cut a text into added tokens, and the stretches of plain text between them."""
        parts, done = [""], 0
        tokens: dict[int, int] = {}  # by their place in `parts`
        for token, start, stop in found:
            parts += filter(None, [text[done:start], text[start:stop]])
            tokens[len(parts) - 1], done = token, stop
        parts += text[done:], ""
        for index in range(1, len(parts) - 1):
            if index not in tokens:
                continue
            added, (before, part, after) = self.added[tokens[index]], parts[index - 1 : index + 2]
            # Inside a word, a single_word token is plain text, and joins the part that it touches.
            if added.single_word and before and not before.endswith(" "):
                parts[index - 1 : index + 1] = before + part, ""
                del tokens[index]
                tokens.pop(index - 1, None)
            elif added.single_word and after and not after.startswith(" "):
                parts[index : index + 2] = "", part + after
                del tokens[index]
                tokens.pop(index + 1, None)
            else:
                parts[index - 1] = before.rstrip() if added.lstrip else before
                parts[index + 1] = after.lstrip() if added.rstrip else after
        return [tokens.get(index, part) for index, part in enumerate(parts) if part]

    def _find_piece(self, piece: str) -> int | None:
        token: int = self._model.PieceToId(piece)
        return token if self._model.IdToPiece(token) == piece else None

    def _role(self, settings: Settings, role: str, wanted: bool) -> list[int]:
        token = self.find(settings.roles.get(role, ""))
        return [token] if wanted and token is not None else []


@lru_cache(maxsize=1)
def _without(model: SentencePieceProcessor, avoided: frozenset[int]) -> SentencePieceProcessor:
    """Copy a model, and make the avoided tokens control pieces, which no text can spell."""
    from sentencepiece import sentencepiece_model_pb2  # slow to import, and seldom needed

    protocol: Any = sentencepiece_model_pb2  # its classes are made when it is imported
    copy = protocol.ModelProto.FromString(model.serialized_model_proto())
    for token in avoided:
        if token < len(model) and not model.IsUnknown(token) and not model.IsByte(token):
            copy.pieces[token].type = copy.pieces[token].CONTROL
    return SentencePieceProcessor(model_proto=copy.SerializeToString())


def _spacing(path: Path, tokenizer_class: str, settings: Settings) -> _Spacing:
    match tokenizer_class.removesuffix("Fast"):
        case "IQuestCoderTokenizer":  # it accepts `legacy`, and ignores it
            space = " " if settings.add_prefix_space else ""
            return _Spacing(at_start=space, after_added_token=space)
        case "LlamaTokenizer" if settings.add_prefix_space is False:
            return _Spacing(_LEAVE_SPACES_ALONE)
        case "LlamaTokenizer" if settings.legacy is False:
            return _Spacing(_LEAVE_SPACES_ALONE, at_start=" ")
        case "LlamaTokenizer" | "CodeLlamaTokenizer" | "GemmaTokenizer":
            return _Spacing()
    raise LoweringError(
        f"{path.with_name('tokenizer_config.json')}: tokenizer_class "
        f"({tokenizer_class}) is supported only with a tokenizer.json"
    )
