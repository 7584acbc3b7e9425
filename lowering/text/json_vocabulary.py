"""A vocabulary in tokenizer.json, run by the tokenizers library."""

import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice
from operator import attrgetter
from pathlib import Path

import tokenizers
from tokenizers.models import WordLevel
from tokenizers.processors import TemplateProcessing

from lowering.text.byte_characters import to_bytes
from lowering.text.files import read_text, reading
from lowering.text.settings import AddedToken, Settings
from lowering.text.stand_ins import unused_characters
from lowering.text.vocabulary import Occurrence

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class JsonVocabulary:
    pipeline: tokenizers.Tokenizer
    as_published: bool
    """Whether the pipeline is just what a tokenizer.json says."""

    tokenizer_class = "PreTrainedTokenizerFast"  # any other would rebuild the pipeline

    @cached_property
    def added(self) -> dict[int, AddedToken]:
        return _added_tokens(self.pipeline)

    @property
    def framing(self) -> tuple[list[int], list[int]]:
        return _framing(self.pipeline)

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
        opening, closing = islice(unused_characters(text), 2)
        aliases = {one.token: f"{opening}{one.token}{closing}" for one in kept}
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
        # Each step says whether it changed the pipeline.
        changes = [
            _drop_training_settings(pipeline),
            _add_declared_tokens(pipeline, settings),
            _follow_llamas_switches(pipeline, settings),
        ]
    return JsonVocabulary(pipeline, as_published=not any(changes))


def _drop_training_settings(pipeline: tokenizers.Tokenizer) -> bool:
    """Switch off what would silently cut a prompt, pad it or split it at random."""
    dropout = getattr(pipeline.model, "dropout", None)
    found = bool(pipeline.truncation or pipeline.padding or dropout)
    pipeline.no_truncation()
    pipeline.no_padding()
    if dropout:
        pipeline.model.dropout = None
    return found


def _add_declared_tokens(pipeline: tokenizers.Tokenizer, settings: Settings) -> bool:
    """Add the tokens that only the settings declare. As in transformers, their flags prevail."""
    known = set(_added_tokens(pipeline).values())
    declared = [token for _, token in sorted(settings.added_tokens_decoder.items())]
    spellings = {token.content for token in (*known, *declared)}
    declared += [
        token
        for token in settings.special_tokens
        if token.content not in spellings and pipeline.token_to_id(token.content) is not None
    ]
    new = [tokenizers.AddedToken(**vars(token)) for token in declared if token not in known]
    if new:
        pipeline.add_tokens(new)
    return bool(new)


def _follow_llamas_switches(pipeline: tokenizers.Tokenizer, settings: Settings) -> bool:
    """Let `add_bos_token` and `add_eos_token` replace the file's rule, as transformers 4 does.

    DeepSeek's models get BOS only so. transformers 5 ignores the switches, but it also leaves them
    out of the files that it saves.
    """
    is_llama = settings.class_name in ("LlamaTokenizer", "CodeLlamaTokenizer")
    if not is_llama or settings.add_bos_token is None:
        return False
    before = _named(pipeline, settings.roles.get("bos_token") if settings.add_bos_token else None)
    after = _named(pipeline, settings.roles.get("eos_token") if settings.add_eos_token else None)
    if _framing(pipeline) == (list(before.values()), list(after.values())):
        return False
    pipeline.post_processor = framing_processor(before, after)
    return True


def framing_processor(before: dict[str, int], after: dict[str, int]) -> TemplateProcessing:
    """Make the step that puts tokens, given by their text and id, around each text."""
    single = [*(f"{text}:0" for text in before), "$A:0", *(f"{text}:0" for text in after)]
    return TemplateProcessing(single, special_tokens=list((before | after).items()))


def _named(pipeline: tokenizers.Tokenizer, text: str | None) -> dict[str, int]:
    return {text: token} if text and (token := pipeline.token_to_id(text)) is not None else {}


def _framing(pipeline: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """Find what the pipeline puts around a text, by giving its last step a text of one token."""
    probe = tokenizers.Tokenizer(WordLevel({"a": 0}))
    probe.post_processor = pipeline.post_processor
    encoding = probe.encode("a")
    place = encoding.special_tokens_mask.index(0)
    return encoding.ids[:place], encoding.ids[place + 1 :]


def _added_tokens(pipeline: tokenizers.Tokenizer) -> dict[int, AddedToken]:
    flags = attrgetter(*(field.name for field in fields(AddedToken)))
    added = pipeline.get_added_tokens_decoder()
    return {token: AddedToken(*flags(one)) for token, one in added.items()}


def _partial_character(piece: str) -> bytes:
    """The bytes of a piece that is not whole UTF-8. The library gives only text."""
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return to_bytes(piece)
