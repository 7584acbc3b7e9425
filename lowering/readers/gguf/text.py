"""A GGUF's tokenizer, chat template and end tokens, as the files that any export holds."""

import warnings
from collections.abc import Iterator

from lowering.readers.gguf.end_tokens import end_tokens, with_control_tokens
from lowering.readers.gguf.lost_settings import (
    space_stripping_tokens,
    with_lost_settings,
    word_rule,
)
from lowering.readers.gguf.merging import byte_level_json, character_level_json
from lowering.readers.gguf.pre_tokenizers import RULES
from lowering.readers.gguf.sampling import read_sampling
from lowering.readers.gguf.sentencepiece_model import tokenizer_model
from lowering.readers.gguf.vocabulary import Vocabulary, read_vocabulary
from lowering.text.files import Document, TextFiles, reading
from lowering.text.generation_config import with_end_tokens
from lowering.text.settings import json_file
from lowering.text.template import Template
from lowering.text.template_files import TEMPLATE_FILE, join_templates

_OTHER_NORMALIZERS = ("normalizer.lowercase", "normalizer.strip_accents", "precompiled_charsmap")


def read_text_files(origin: str, metadata: Document) -> TextFiles:
    vocabulary = with_control_tokens(with_lost_settings(read_vocabulary(origin, metadata)))
    generation = with_end_tokens(read_sampling(origin, metadata), end_tokens(vocabulary))
    if not vocabulary.tokens:
        return generation

    files = {**generation.files, **_template_file(origin, vocabulary)}
    if unknown := " and ".join(_unknown_settings(vocabulary, metadata)):
        warnings.warn(
            f"{origin}: {unknown} is not supported, so the export takes token ids only; "
            "for text, copy the publisher's tokenizer.json into it",
            stacklevel=1,
        )
        files["tokenizer_config.json"] = json_file(_roles(vocabulary))
        return TextFiles(files, generation.end_tokens)
    with reading(f"{origin}: tokenizer.ggml.tokens"):
        files |= _WRITERS[vocabulary.kind](origin, vocabulary)
    return TextFiles(files, generation.end_tokens, ends_by_spelling=True)


def _template_file(origin: str, vocabulary: Vocabulary) -> dict[str, bytes]:
    key = f"{origin}: tokenizer.chat_template"
    named = {"default": Template(key, vocabulary.chat_template)} if vocabulary.chat_template else {}
    if vocabulary.tool_use_template:
        named["tool_use"] = Template(f"{key}.tool_use", vocabulary.tool_use_template)
    template = join_templates(named)
    return {TEMPLATE_FILE: template.source.encode()} if template else {}


def _unknown_settings(vocabulary: Vocabulary, metadata: Document) -> Iterator[str]:
    if vocabulary.kind not in _WRITERS:
        yield f"tokenizer.ggml.model ({vocabulary.model!r})"
    elif vocabulary.kind == "gpt2" and vocabulary.pre not in RULES:
        yield f"tokenizer.ggml.pre ({vocabulary.pre!r})"
    elif vocabulary.kind != "gpt2" and vocabulary.nfc:
        yield "tokenizer.ggml.normalizer.nfc"
    yield from filter(metadata.get, (f"tokenizer.ggml.{key}" for key in _OTHER_NORMALIZERS))


def _sentencepiece_files(origin: str, vocabulary: Vocabulary) -> dict[str, bytes]:
    stripping = space_stripping_tokens(vocabulary)
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": vocabulary.add_bos_token is not False,
        "add_eos_token": vocabulary.add_eos_token,
        "add_prefix_space": vocabulary.add_space_prefix and vocabulary.prepend_scheme != "never",
        "legacy": vocabulary.prepend_scheme != "first",
        "added_tokens_decoder": {
            token: {"content": vocabulary.tokens[token], "special": special, "normalized": False}
            | ({"rstrip": True} if token in stripping else {})
            for token, special in vocabulary.added_tokens().items()
        },
    }
    return {
        "tokenizer.model": tokenizer_model(origin, vocabulary),
        "tokenizer_config.json": json_file(settings | _roles(vocabulary)),
    }


def _byte_level_files(origin: str, vocabulary: Vocabulary) -> dict[str, bytes]:
    if vocabulary.pre == "default":
        warnings.warn(
            f"{origin}: tokenizer.ggml.pre does not name the publisher's pre-tokenizer, so text is "
            "cut by llama.cpp's default rule, and may get other ids than the publisher's",
            stacklevel=1,
        )
    rule = word_rule(vocabulary)
    adds_bos = rule.adds_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token
    return _json_files(byte_level_json(origin, vocabulary, rule, adds_bos), vocabulary, adds_bos)


def _gemma4_files(origin: str, vocabulary: Vocabulary) -> dict[str, bytes]:
    """It always gets BOS, as in llama.cpp: the first files' `add_bos_token` is wrong."""
    return _json_files(character_level_json(origin, vocabulary, True), vocabulary, True)


_WRITERS = {"llama": _sentencepiece_files, "gpt2": _byte_level_files, "gemma4": _gemma4_files}


def _json_files(pipeline: bytes, vocabulary: Vocabulary, adds_bos: bool) -> dict[str, bytes]:
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": adds_bos,
        "add_eos_token": vocabulary.add_eos_token,
    }
    return {
        "tokenizer.json": pipeline,
        "tokenizer_config.json": json_file(settings | _roles(vocabulary)),
    }


def _roles(vocabulary: Vocabulary) -> Document:
    ids = {"bos_token": vocabulary.bos_token_id, "eos_token": vocabulary.eos_token_id}
    # A role makes a token special, which the converter's choice of these two need not be.
    lesser = {"unk_token": vocabulary.unknown_token_id, "pad_token": vocabulary.padding_token_id}
    added = vocabulary.added_tokens()
    ids |= {role: token for role, token in lesser.items() if token in added}
    return {role: vocabulary.tokens[token] for role, token in ids.items() if token is not None}
