"""A GGUF's vocabulary with a list of merges, as a tokenizer.json."""

import reprlib

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from lowering.errors import refuse
from lowering.readers.gguf.pre_tokenizers import Rule
from lowering.readers.gguf.vocabulary import Vocabulary
from lowering.text.json_vocabulary import framing_processor

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def byte_level_json(origin: str, vocabulary: Vocabulary, rule: Rule, adds_bos: bool) -> bytes:
    """The text is cut into words by the rule, and their bytes merge."""
    tokenizer = Tokenizer(models.BPE(*_merges(origin, vocabulary), ignore_merges=rule.whole_words))
    if rule.nfc if vocabulary.nfc is None else vocabulary.nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = rule.pre_tokenizer()
    tokenizer.decoder = decoders.ByteLevel()
    return _finished(tokenizer, vocabulary, adds_bos)


def character_level_json(origin: str, vocabulary: Vocabulary, adds_bos: bool) -> bytes:
    """Gemma 4's: the characters of the whole text merge, and an unknown one becomes its bytes."""
    tokenizer = Tokenizer(models.BPE(*_merges(origin, vocabulary), byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    return _finished(tokenizer, vocabulary, adds_bos)


def _finished(tokenizer: Tokenizer, vocabulary: Vocabulary, adds_bos: bool) -> bytes:
    tokenizer.add_tokens(
        [
            AddedToken(vocabulary.tokens[token], special=special, normalized=False)
            for token, special in vocabulary.added_tokens().items()
        ]
    )
    before = _named(vocabulary, vocabulary.bos_token_id if adds_bos else None)
    after = _named(vocabulary, vocabulary.eos_token_id if vocabulary.add_eos_token else None)
    if before or after:
        tokenizer.post_processor = framing_processor(before, after)
    document: str = tokenizer.to_str()
    return document.encode()


def _merges(origin: str, vocabulary: Vocabulary) -> tuple[dict[str, int], list[tuple[str, str]]]:
    # The converter pads the list to the embedding's height, with tokens that the publisher lacks.
    types, count = vocabulary.types, len(vocabulary.tokens)
    while count and types[count - 1] == TokenType.UNUSED:
        count -= 1
    ids = {text: token for token, text in enumerate(vocabulary.tokens[:count])}
    merges = [merge.partition(" ")[::2] for merge in vocabulary.merges]
    faults = [
        f"has {reprlib.repr(f'{left} {right}')}, which does not join two tokens into a third"
        for left, right in merges
        if not (left in ids and right in ids and left + right in ids)
    ]
    if "merges" not in vocabulary.model_fields_set:
        faults.append("is missing")
    refuse(origin, (f"tokenizer.ggml.merges {fault}" for fault in faults))
    return ids, merges


def _named(vocabulary: Vocabulary, token: int | None) -> dict[str, int]:
    return {} if token is None else {vocabulary.tokens[token]: token}
