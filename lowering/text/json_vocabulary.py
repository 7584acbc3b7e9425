"""A vocabulary in tokenizer.json, run by the tokenizers library."""

import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import tokenizers
from tokenizers.processors import TemplateProcessing

from lowering.text.files import read_text, reading
from lowering.text.settings import AddedToken, Settings, with_default_roles
from lowering.text.stand_ins import unused_characters
from lowering.text.vocabulary import Occurrence

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes a visible Latin-1 byte as itself, and the rest from U+0100 up.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = dict(enumerate(_INVISIBLE_BYTES, start=0x100))


@dataclass(frozen=True)
class JsonVocabulary:
    pipeline: tokenizers.Tokenizer

    @cached_property
    def added(self) -> dict[int, AddedToken]:
        return {
            token: AddedToken(*(getattr(added, field.name) for field in fields(AddedToken)))
            for token, added in self.pipeline.get_added_tokens_decoder().items()
        }

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self.pipeline.encode(text, add_special_tokens=add_special_tokens).ids)

    def locate(self, text: str) -> tuple[list[int], list[Occurrence]]:
        encoding = self.pipeline.encode(text, add_special_tokens=False)
        ids, occurrences = encoding.ids, []
        for token, (start, stop) in zip(ids, encoding.offsets, strict=True):
            if added := self.added.get(token):
                # The offsets take in the spaces that a token strips, or the text that is unknown.
                if (exact := text.find(added.content, start, stop)) >= 0:
                    occurrences.append(Occurrence(token, exact, exact + len(added.content)))
                elif added.normalized:
                    occurrences.append(Occurrence(token, start, stop))
        return ids, occurrences

    def encode_around(self, text: str, kept: Sequence[Occurrence], avoided: Set[int]) -> list[int]:
        # The library reads every copy of an added token or none, so the kept copies get aliases
        # in a pipeline that knows only those. Spaces and prefixes then fall as they always do.
        mark = next(unused_characters(text))
        aliases = {one.token: f"{mark}{one.token}{mark}" for one in kept}
        pipeline = tokenizers.Tokenizer(self.pipeline.model)
        pipeline.normalizer = self.pipeline.normalizer
        pipeline.pre_tokenizer = self.pipeline.pre_tokenizer
        for token, alias in aliases.items():
            added = replace(self.added[token], content=alias, single_word=False)
            pipeline.add_tokens([tokenizers.AddedToken(**vars(added))])
        originals = {pipeline.token_to_id(alias): token for token, alias in aliases.items()}

        parts: list[str] = []
        done = 0
        for token, start, stop in kept:
            parts += text[done:start], aliases[token]
            done = stop
        ids: list[int] = []
        for token in pipeline.encode("".join(parts) + text[done:]).ids:
            ids += [originals[token]] if token in originals else self._avoiding(token, avoided)
        return ids

    def _avoiding(self, token: int, avoided: Set[int]) -> Iterator[int]:
        """Break up an avoided token that the base vocabulary has too, and made from plain text."""
        model = self.pipeline.model
        piece = model.id_to_token(token) if token in avoided else ""
        halves = [*model.tokenize(piece[:1]), *model.tokenize(piece[1:])] if piece else []
        if not halves or any(half.id == token for half in halves):  # it has no other spelling
            yield token
        else:
            for half in halves:
                yield from self._avoiding(half.id, avoided - {token})

    def is_special(self, token: int) -> bool:
        return token in self.added and self.added[token].special

    def find(self, piece: str) -> int | None:
        token: int | None = self.pipeline.token_to_id(piece)
        return token

    def spell(self, token: int, opens_text: bool) -> bytes:
        piece: str | None = self.pipeline.id_to_token(token)
        if piece is None:
            return b""
        text: str = self.pipeline.decode([token], skip_special_tokens=False)
        if _REPLACEMENT in text and _REPLACEMENT not in piece:
            return _partial_character(piece)
        if not opens_text:
            # Decoders trim the start of a text, so a second copy shows the token untrimmed.
            text = self.pipeline.decode([token, token], skip_special_tokens=False)[len(text) :]
        return text.encode()


def read_json_vocabulary(path: Path, settings: Settings) -> JsonVocabulary:
    text = read_text(path)
    with reading(path):
        pipeline = tokenizers.Tokenizer.from_str(text)
    # These are left over from training, and would silently cut or pad a prompt.
    pipeline.no_truncation()
    pipeline.no_padding()
    _add_missing_tokens(pipeline, settings)
    _follow_llamas_switches(pipeline, settings)
    return JsonVocabulary(pipeline)


def _follow_llamas_switches(pipeline: tokenizers.Tokenizer, settings: Settings) -> None:
    """In transformers 4 they replace the file's own rule, and DeepSeek's models get BOS only so.

    transformers 5 ignores the switches, but it also leaves them out of the files that it saves.
    """
    name = (settings.tokenizer_class or "").removesuffix("Fast")
    if name not in ("LlamaTokenizer", "CodeLlamaTokenizer") or settings.add_bos_token is None:
        return
    roles = with_default_roles(settings).roles
    switches = {"bos_token": settings.add_bos_token, "eos_token": settings.add_eos_token}
    added = {
        role: token
        for role, wanted in switches.items()
        if wanted and (token := pipeline.token_to_id(roles[role])) is not None
    }
    template = [part for part in ("bos_token", "$A", "eos_token") if part in ("$A", *added)]
    pipeline.post_processor = TemplateProcessing(template, special_tokens=list(added.items()))


def _add_missing_tokens(pipeline: tokenizers.Tokenizer, settings: Settings) -> None:
    """Publishers sometimes declare a token in the settings alone."""
    known = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    declared = [token for _, token in sorted(settings.added_tokens_decoder.items())]
    declared += [
        token
        for token in settings.special_tokens
        if pipeline.token_to_id(token.content) is not None
    ]
    pipeline.add_tokens(
        [tokenizers.AddedToken(**vars(token)) for token in declared if token.content not in known]
    )


def _partial_character(piece: str) -> bytes:
    """The bytes of a piece that is not whole UTF-8. The library gives only text."""
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.translate(_TO_LATIN_1).encode("latin-1")
